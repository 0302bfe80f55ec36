"""Applies an op's elementwise steps to a tile of [rows, channels]."""

import triton
import triton.language as tl

from opgraft.kernels.triton.common import load_tile, round_as


@triton.jit
def _relu6(x: tl.tensor) -> tl.tensor:
    """A NaN fails both comparisons, and so passes through."""
    return tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))


@triton.jit
def _activated(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif kind == "relu6":
        y = _relu6(x)
    elif kind == "hardswish":
        y = x * (_relu6(x + 3) * (1 / 6))
    elif kind == "silu":
        y = x / (1 + tl.exp(-x))
    elif kind == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        tl.static_assert(kind == "gelu_tanh")
        # (1 + tanh(u)) / 2 = sigmoid(2 u)
        y = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    return y


@triton.jit
def _step(
    x: tl.tensor,
    layer: tl.constexpr,
    index: tl.constexpr,
    operand: tl.tensor,
    strides: tl.tuple,
    tile: tl.tuple,
) -> tl.tensor:
    step: tl.constexpr = layer.epilogue[index]
    kind: tl.constexpr = step.kind
    if operand is None:
        y = _activated(x, kind)
    elif kind == "add":
        y = x + load_tile(operand, strides, tile)
    elif kind == "sub":
        y = x - load_tile(operand, strides, tile)
    elif kind == "mul":
        y = x * load_tile(operand, strides, tile)
    else:
        y = x * tl.rsqrt(load_tile(operand, strides, tile) + step.epsilon)
    dtype: tl.constexpr = step.dtype
    return round_as(y, dtype)


@triton.jit
def finish(
    sums: tl.tensor, layer: tl.constexpr, operands: tl.tuple, strides: tl.tuple, tile: tl.tuple
) -> tl.tensor:
    """`operands` and `strides` are the addend's, and then each step's."""
    values = sums * layer.alpha
    if operands[0] is not None:
        values += layer.beta * load_tile(operands[0], strides[0], tile)
    dtype: tl.constexpr = layer.dtype
    values = round_as(values, dtype)
    for index in tl.static_range(len(layer.epilogue)):
        values = _step(values, layer, index, operands[index + 1], strides[index + 1], tile)
    return values
