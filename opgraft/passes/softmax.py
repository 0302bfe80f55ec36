"""Reads an attention that is written out as two matmuls with a softmax between them."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.types import TensorType, type_of
from opgraft.passes.matching import NearMiss
from opgraft.passes.values import constant_of, either_order, producer, unreshaped

_ABSORBS_SCORES = -1e30
"""Adding such a number to a score, in fp32, is the same as putting it in the score's place."""
_OTHER_SCORES = "its scores are not `scale * query @ keys + mask`, with one mask and no cap"
_NO_SOFTMAX = "its weights are not a plain softmax over the cache, with no sinks"


class Scores(NamedTuple):
    products: core.Matmul
    scale: float
    bias: SSAValue | None = None
    biased: TensorType | None = None
    """The type that the bias is broadcast to."""


def scores_of(weights: SSAValue, build: CoreBuilder) -> Scores:
    """Those that `weights` are the softmax of. Raises `NearMiss`."""
    value, bias, biased, scale = _inside(_softmax_input(weights)), None, None, 1.0
    if add := producer(value, core.Add):
        value, bias = next((p for p in either_order(add) if _are_scores(p[0])), add.operands)
        biased = add.type
    elif (fill := producer(value, core.Fill)) and _hides(fill.attrs):
        (value, mask), biased = fill.operands, fill.type
        zero, type_ = build.constant(0, "fp32"), TensorType.of(type_of(mask).shape, "fp32")
        bias = build.add_op(core.Fill.of([zero, mask], [type_], fill.attrs))
    if biased and type_of(value).shape != biased.shape:
        raise NearMiss(_OTHER_SCORES)
    value = _inside(value)
    while scaled := _scaled(value):
        value, scale = _inside(scaled[0]), scale * scaled[1]
    products = producer(value, core.Matmul)
    if not products or not is_plain_product(products):
        raise NearMiss(_OTHER_SCORES)
    return Scores(products, scale, bias, biased)


def is_plain_product(op: core.Matmul) -> bool:
    """Of two batches of matrices, neither of which is broadcast."""
    alike = type_of(op.lhs).shape[:-2] == type_of(op.rhs).shape[:-2]
    return alike and not op.addend and op.attrs.alpha == 1


def _inside(value: SSAValue) -> SSAValue:
    """Before reshapes and casts. What the kernels never store must have no other reader."""
    while op := producer(value, (core.Reshape, core.Cast)):
        if not op.operands[0].has_one_use():
            break
        value = op.operands[0]
    return value


def _softmax_input(weights: SSAValue) -> SSAValue:
    """The `x` in `exp(x - max(x)) / sum(exp(x - max(x)))`, along its last axis."""
    inner, length = _inside(weights), type_of(weights).shape[-1]
    if producer(inner, (core.Reshape, core.Cast)) or not weights.has_one_use():
        raise NearMiss("its softmax has another reader, and the kernels never store it")
    quotient = producer(inner, core.Div)
    power = producer(quotient.lhs, core.Exp) if quotient else None
    shifted = producer(power.input, core.Sub) if power else None
    if not (quotient and power and shifted) or shifted.type.shape[-1:] != (length,):
        raise NearMiss(_NO_SOFTMAX)
    reductions = (core.Sum, quotient.rhs, power.result), (core.Amax, shifted.rhs, shifted.lhs)
    for kind, reduced, of in reductions:
        op = reduced.owner
        if not isinstance(op, kind) or op.input is not of or op.attrs.axes != (op.type.rank - 1,):
            raise NearMiss(_NO_SOFTMAX)
    return shifted.lhs


def _hides(filling: core.Filling) -> bool:
    return filling.number is None or filling.number <= _ABSORBS_SCORES


def _scaled(value: SSAValue) -> tuple[SSAValue, float] | None:
    if (quotient := producer(value, core.Div)) and (divisor := constant_of(quotient.rhs)):
        return quotient.lhs, 1 / divisor
    factors = ((x, constant_of(other)) for x, other in either_order(producer(value, core.Mul)))
    return next(((x, factor) for x, factor in factors if factor is not None), None)


def _are_scores(value: SSAValue) -> bool:
    while scaled := _scaled(value := _inside(value)):
        value = scaled[0]
    return producer(unreshaped(value), core.Matmul) is not None
