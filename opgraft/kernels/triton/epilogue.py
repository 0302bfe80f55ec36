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
def _step(x: tl.tensor, layer: tl.constexpr, index: tl.constexpr, operand: tl.tensor) -> tl.tensor:
    step: tl.constexpr = layer.epilogue[index]
    kind: tl.constexpr = step.kind
    if kind == "add":
        y = x + operand.to(tl.float32)
    elif kind == "sub":
        y = x - operand.to(tl.float32)
    elif kind == "mul":
        y = x * operand.to(tl.float32)
    elif kind == "over_root":
        y = x * tl.rsqrt(operand.to(tl.float32) + step.epsilon)
    else:
        y = _activated(x, kind)
    dtype: tl.constexpr = step.dtype
    return round_as(y, dtype)


@triton.jit
def per_channel(operands: tl.tuple, strides: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """What `finish` takes as `early`. These need so few registers that they can wait in them."""
    loaded = ()  # type: tl.tuple
    for index in tl.static_range(len(strides)):
        if operands[index] is None or len(strides[index]) > 1:
            loaded += (tile.channels,)  # A tuple cannot hold None.
        else:
            loaded += (load_tile(operands[index], strides[index], tile),)
    return loaded


@triton.jit
def finish(
    sums: tl.tensor,
    layer: tl.constexpr,
    operands: tl.tuple,
    strides: tl.tuple,
    tile: tl.tuple,
    early: tl.tuple = None,
) -> tl.tensor:
    """`operands` and `strides` are the addend's, and then each step's.

    All are loaded before the first is used: each use may be a barrier, which no load would pass.
    """
    vectors = per_channel(operands, strides, tile) if early is None else early
    loaded = ()  # type: tl.tuple
    for index in tl.static_range(len(strides)):
        if len(strides[index]) > 1:
            loaded += (load_tile(operands[index], strides[index], tile),)
        else:
            loaded += (vectors[index],)
    values = sums * layer.alpha
    if operands[0] is not None:
        values += layer.beta * loaded[0].to(tl.float32)
    dtype: tl.constexpr = layer.dtype
    values = round_as(values, dtype)
    for index in tl.static_range(len(layer.epilogue)):
        values = _step(values, layer, index, loaded[index + 1])
    return values
