"""Reads the scores of an attention in plain ops, and how it takes its caches and its mask."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.decode_attention import (
    ABSORBING,
)
from opgraft.ir.types import TensorType, static_size, type_of, without_unit_dims
from opgraft.passes.axes import layout_of, parts_of, source_of
from opgraft.passes.matching import NearMiss, require_no_rounding
from opgraft.passes.values import (
    below_largest,
    constant_of,
    either_order,
    look_through,
    producer,
    softmax_input,
    unwidened,
)

_CHANNELS = 3
_OTHER_SCORES = (
    "its scores are not `constant * query @ keys + mask`, with one mask and any cap before it"
)
_NO_SOFTMAX = "its weights are not a softmax over the cache. It may come from torch's math backend"
_CONVERSIONS = (core.Reshape, core.Cast)


def copies_of_heads(operand: SSAValue, tokens: int, transposed: bool) -> int | None:
    """How often it repeats each head of a cache, whose axis `tokens` is that of its tokens.

    None unless it holds a matrix of tokens by channels for each batch, head and copy.
    """
    source, layout = source_of(operand)
    if not layout:
        return None
    shape, sides = type_of(source).shape, (_CHANNELS, tokens) if transposed else (tokens, _CHANNELS)
    leading = [part for parts in layout[:-2] for part in parts]
    heads = parts_of([0, 3 - tokens], shape)
    in_order = layout[-2:] == layout_of(sides, shape) and leading[: len(heads)] == heads
    return static_size([part.size for part in leading[len(heads) :]]) if in_order else None


def unscaled(value: SSAValue) -> tuple[SSAValue, float]:
    """It is the first times the second."""
    factor = 1.0
    while scaled := _scaled(value):
        value, factor = scaled[0], factor * scaled[1]
    return value, factor


def mask_of(bias: SSAValue) -> tuple[SSAValue, core.Filling | None]:
    """Kernels broadcast a mask themselves, and turn booleans into a bias."""
    bias = look_through(bias, core.Broadcast)
    fill = producer(bias, core.Fill)
    if fill and constant_of(fill.operands[0]) == 0:
        return fill.operands[1], fill.attrs
    return unwidened(bias), None


class _Scores(NamedTuple):
    products: core.Matmul
    scale: float
    bias: SSAValue | None = None
    biased: TensorType | None = None
    """The type that the bias is broadcast to."""
    sinks: SSAValue | None = None
    """[batch, heads, tokens, 1], if the softmax has such a last column."""
    cap: float = 0.0


def scores_of(weights: SSAValue, build: CoreBuilder) -> _Scores:
    """The scores that `weights` are the softmax of. Raises `NearMiss`."""
    dtype, bias, biased, scale = type_of(weights).dtype, None, None, 1.0
    value, sinks = _softmax_input(weights)
    value = _inside(value, dtype)
    if add := producer(value, core.Add):
        value, bias = next((p for p in either_order(add) if _are_scores(p[0])), add.operands)
        biased = add.type
    elif fill := producer(value, core.Fill):
        value, biased, bias = fill.operands[0], fill.type, _as_bias(fill, build)
    if biased and type_of(value).shape != biased.shape:
        raise NearMiss(_OTHER_SCORES)
    cap = 0.0
    while scaled := _scaled(value := _inside(value, dtype)):
        value, scale = scaled[0], scale * scaled[1]
    if (capping := producer(value, core.Tanh)) and scale:
        value, cap = capping.input, abs(scale)
        while scaled := _scaled(value := _inside(value, dtype)):
            value, scale = scaled[0], scale * scaled[1]
    products = producer(value, core.Matmul)
    if not products or not is_plain_product(products):
        raise NearMiss(_OTHER_SCORES)
    return _Scores(products, scale, bias, biased, sinks, cap)


def is_plain_product(op: core.Matmul) -> bool:
    """Whether it multiplies two batches of matrices, neither of which is broadcast."""
    left, right = (type_of(side).shape[:-2] for side in (op.lhs, op.rhs))
    # On a GPU, Inductor squeezes a batch of one.
    alike = left == right or not without_unit_dims((*left, *right))
    return alike and not op.addend and op.attrs.alpha == 1


def is_like_a_softmax(weights: SSAValue) -> bool:
    quotient = producer(look_through(weights, _CONVERSIONS), core.Div)
    return bool(quotient and producer(quotient.lhs, core.Exp))


def with_last_column(weights: SSAValue) -> SSAValue:
    """What they are all but the last column of, or else themselves."""
    cut = producer(look_through(weights, _CONVERSIONS), core.Slice)
    if not cut or (cut.attrs.axis, cut.attrs.start, cut.attrs.step) != (cut.type.rank - 1, 0, 1):
        return weights
    return (
        cut.input
        if type_of(cut.input).shape[-1] == 1 + cut.attrs.stop or cut.attrs.stop == -1
        else weights
    )


def _inside(value: SSAValue, dtype: str) -> SSAValue:
    """`value` before its reshapes and casts, which may round only to the attention's `dtype`."""
    while isinstance(op := value.owner, _CONVERSIONS):
        require_no_rounding([op], dtype)
        if not op.input.has_one_use():
            raise NearMiss("its scores or weights have another reader, and are never stored")
        value = op.input
    return value


def _softmax_input(weights: SSAValue) -> tuple[SSAValue, SSAValue | None]:
    """The scores, and any column that follows them in the softmax and is dropped after it."""
    type_, whole, sinks = type_of(weights), with_last_column(weights), None
    if not (weights.has_one_use() and whole.has_one_use() and _inside(weights, type_.dtype)):
        raise NearMiss("its weights have another reader, and are never stored")
    scores = softmax_input(_inside(whole, type_.dtype))
    if scores and whole is not weights:
        scores = _inside(scores, type_.dtype)
        joined = producer(below_largest(scores) or scores, core.Concat)
        if not joined or joined.attrs.axis != joined.type.rank - 1 or len(joined.operands) != 2:
            raise NearMiss(_NO_SOFTMAX)
        scores, sinks = joined.operands
    if not scores or type_of(scores).shape[-1:] != type_.shape[-1:]:
        raise NearMiss(_NO_SOFTMAX)
    return scores, sinks


def _as_bias(fill: core.Fill, build: CoreBuilder) -> SSAValue:
    if (number := fill.attrs.number) is not None and number > ABSORBING:
        raise NearMiss(f"it puts {number:g} in the place of hidden scores: add that, or use -inf")
    mask = fill.operands[1]
    zero, type_ = build.constant(0, "fp32"), TensorType.of(type_of(mask).shape, "fp32")
    return build.add_op(core.Fill.of([zero, mask], [type_], fill.attrs))


def _scaled(value: SSAValue) -> tuple[SSAValue, float] | None:
    if (quotient := producer(value, core.Div)) and (divisor := constant_of(quotient.rhs)):
        return quotient.lhs, 1 / divisor
    factors = ((x, constant_of(other)) for x, other in either_order(producer(value, core.Mul)))
    return next(((x, factor) for x, factor in factors if factor is not None), None)


def _are_scores(value: SSAValue) -> bool:
    while scaled := _scaled(value := look_through(value, (*_CONVERSIONS, core.Tanh))):
        value = scaled[0]
    return isinstance(value.owner, core.Matmul)
