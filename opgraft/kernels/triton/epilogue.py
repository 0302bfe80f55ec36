"""Applies an op's elementwise steps to a tile of [rows, channels]."""

import itertools
from collections.abc import Iterable

import triton
import triton.language as tl

from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import Layer
from opgraft.ir.fused.norm import NormAttrs
from opgraft.kernels.triton.common import INTERPRETED, load_tile, narrow_as, type_named


def allows_fp_fusion(parts: Iterable[Layer | NormAttrs]) -> bool:
    """The compiler multiplies 16-bit values in 16 bits, and would then fuse the rounding away."""

    def steps(part: Layer | NormAttrs) -> tuple[Step, ...]:
        is_product = isinstance(part, NormAttrs) and part.round_normed != "fp32"
        return (Step("mul", part.dtype),) * is_product + part.epilogue

    return not any(
        first.kind in ("mul", "relu2") and first.dtype != "fp32" and second.kind in ("add", "sub")
        for part in parts
        for first, second in itertools.pairwise(steps(part))
    )


@triton.jit
def _relu6(x: tl.tensor) -> tl.tensor:
    """A NaN fails both comparisons, and so passes through."""
    return tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))


@triton.jit
def _activated(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "relu6":
        y = _relu6(x)
    elif kind == "hardswish":
        y = x * (_relu6(x + 3) * (1 / 6))
    elif kind == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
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
def stepped(
    x: tl.tensor, layer: tl.constexpr, index: tl.constexpr, operand: tl.tensor
) -> tl.tensor:
    """`x` and the result are as narrow as their rounding: a GPU adds two 16-bit values at once."""
    step: tl.constexpr = layer.epilogue[index]
    kind: tl.constexpr = step.kind
    dtype: tl.constexpr = step.dtype
    wide = x.to(tl.float32)
    # The interpreter has no bf16 arithmetic.
    same = wide if INTERPRETED and x.dtype == tl.bfloat16 else x
    if kind == "add" and same.dtype == operand.dtype and same.dtype == type_named(dtype):
        y = same + operand
    elif kind == "add":
        y = wide + operand.to(tl.float32)
    elif kind == "sub":
        y = wide - operand.to(tl.float32)
    elif kind == "mul" or kind == "over_root":
        y = wide * operand.to(tl.float32)
    elif kind == "relu":
        y = tl.maximum(same, tl.zeros_like(same), tl.PropagateNan.ALL)
    elif kind == "at_least":
        y = tl.where(wide < step.number, step.number, wide)
    elif kind == "at_most":
        y = tl.where(wide > step.number, step.number, wide)
    elif kind == "leaky_relu":
        y = tl.where(wide < 0, wide * step.number, wide)
    elif kind == "nan_to_zero":
        y = tl.where(wide == wide, wide, 0.0)
    elif kind == "minus_inf_to_nan":
        y = tl.where(wide < 0, wide + wide * 0.0, wide)
    elif kind == "plus":
        y = wide + step.number
    elif kind == "swish":
        y = wide / (1 + tl.exp(-step.number * wide))
    elif kind == "swish_by":
        y = wide / (1 + tl.exp(-operand.to(tl.float32) * wide))
    else:
        y = _activated(wide, kind)
    return narrow_as(y, dtype)


@triton.constexpr_function
def _scales_next(layer: Layer, index: int) -> bool:
    """BatchNorm's root and its weight make one factor for each channel, as they do in torch."""
    steps = layer.epilogue[index : index + 2] if index >= 0 else ()
    return [step.kind for step in steps] == ["over_root", "mul"] and steps[0].dtype == "fp32"


@triton.jit
def _root(variance: tl.tensor, layer: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(variance.to(tl.float32) + layer.epilogue[index].epsilon)


@triton.jit
def _operand(loaded: tl.tuple, layer: tl.constexpr, index: tl.constexpr) -> tl.tensor:
    operand = loaded[index + 1]
    if layer.epilogue[index].kind == "over_root":
        operand = _root(operand, layer, index)
    elif _scales_next(layer, index - 1):
        operand = _root(loaded[index], layer, index - 1) * operand.to(tl.float32)
    return operand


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
def step_operands(
    operands: tl.tuple, strides: tl.tuple, tile: tl.tuple, early: tl.tuple = None
) -> tl.tuple:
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
    return finish_with(sums, layer, step_operands(operands, strides, tile, early))


@triton.jit
def finish_with(sums: tl.tensor, layer: tl.constexpr, loaded: tl.tuple) -> tl.tensor:
    values = sums * layer.alpha
    if layer.addend:
        values += layer.beta * loaded[0].to(tl.float32)
    dtype: tl.constexpr = layer.dtype
    values = narrow_as(values, dtype)
    for index in tl.static_range(len(layer.epilogue)):
        if not _scales_next(layer, index):
            values = stepped(values, layer, index, _operand(loaded, layer, index))
    return values.to(tl.float32)
