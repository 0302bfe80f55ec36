"""Matches `x * rsqrt(mean(x * x) + epsilon) * weight`, outwards from the `rsqrt`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.rms_norm import RmsNorm, RmsNormAttrs
from opgraft.ir.op import Op
from opgraft.ir.types import KERNEL_DTYPES, KernelDType, as_kernel_dtype, type_of
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import (
    constant_of,
    either_order,
    is_narrowing,
    is_stored,
    kernel_dtype,
    only_user,
    other_operand,
    producer,
    rounded_result,
    unshaped,
    unwidened,
    users,
)

_NEAR_THE_MEAN = (
    *(core.Add, core.Sub, core.Mul, core.Div, core.Max, core.Min),
    *(core.Scatter, core.Opaque, *core.VIEWS),
)


@dataclass(frozen=True)
class MatchRmsNorm(MatchPass):
    name = "match-rms-norm"
    pattern = "rms_norm"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if isinstance(anchor, core.Pow) and _holds_mean_square(anchor.lhs, 2):
            raise NearMiss("the power of its mean square is not the inverse square root")
        if not isinstance(anchor, core.Rsqrt | core.Sqrt):
            return None
        mean, epsilon = _radicand(anchor.input)
        if not mean:
            return None
        hidden = _normalised_tensor(mean)
        if isinstance(anchor, core.Sqrt):
            raise NearMiss("the root is changed before it divides; epsilon must be inside it")
        require_kernel_dtype(anchor.result)
        if epsilon and not type_of(epsilon).is_scalar:
            raise NearMiss(f"epsilon is {type_of(epsilon).text}, not one number")

        tail, round_root = _scaled_by(anchor.result, hidden)
        weight, one_plus_weight = _plain_weight(tail.weight) if tail.weight else (None, None)
        fixed_epsilon = constant_of(epsilon) if epsilon else 0.0
        others = [weight, unwidened(epsilon) if epsilon and fixed_epsilon is None else None]
        # The sum becomes a result, so no operand may be computed from it.
        summands = _summands(hidden) if all(map(is_stored, filter(None, others))) else []
        attrs = RmsNormAttrs(
            dtype=kernel_dtype(tail.result),
            epsilon=fixed_epsilon,
            residual=kernel_dtype(hidden) if summands else None,
            weight=weight is not None,
            one_plus_weight=one_plus_weight,
            round_root=round_root,
            round_normed=tail.round_normed,
        )
        operands = [*(summands or [hidden]), *filter(None, others)]
        return Match(RmsNorm, attrs, operands, [tail.result, hidden] if summands else [tail.result])


def _radicand(value: SSAValue) -> tuple[core.Reduction | None, SSAValue | None]:
    """The reduction and the epsilon of `reduction + epsilon`, or of a bare reduction."""
    value = unshaped(value)
    spellings = [*either_order(producer(value, core.Add)), (value, None)]
    for term, epsilon in spellings:
        if reduction := producer(unshaped(term), core.Reduction):
            return reduction, epsilon
    for term, _ in spellings:
        step = producer(unshaped(term), (core.Opaque, core.Computation))
        if step and any(_holds_mean_square(operand, 3) for operand in step.operands):
            what = step.attrs.op if isinstance(step, core.Opaque) else step.name
            what = "clamping" if isinstance(step, core.Max | core.Min) else what
            raise NearMiss(f"the mean passes through {what} on its way to the root")
    return None, None


def _holds_mean_square(value: SSAValue, steps: int) -> bool:
    """Whether a few steps lead to it from a mean or a sum of squares."""
    if mean := producer(unshaped(value), core.Reduction):
        return bool(producer(unwidened(mean.input), core.Square))
    step = producer(unshaped(value), _NEAR_THE_MEAN)
    return bool(step and steps and any(_holds_mean_square(v, steps - 1) for v in step.operands))


def _normalised_tensor(mean: core.Reduction) -> SSAValue:
    """The x of `mean(x * x)` over the last axis."""
    square = producer(unwidened(mean.input), core.Square)
    if not square:
        raise NearMiss("what is averaged is not the square of one tensor")
    if isinstance(mean, core.Sum):
        raise NearMiss("the squares are summed, not averaged")
    *leading, _ = shape = square.type.shape or (1,)
    axes = mean.attrs.axes
    if len(leading) not in axes or any(shape[axis] != 1 for axis in axes[:-1]):
        named = f"ax{'is' if len(axes) == 1 else 'es'} {', '.join(map(str, axes))}"
        raise NearMiss(f"the mean runs over {named}, not the last{' alone' * (len(axes) > 1)}")
    hidden = unwidened(square.input)
    require_kernel_dtype(hidden)
    difference = producer(hidden, core.Sub)
    if difference and producer(unshaped(difference.rhs), core.Mean):
        raise NearMiss("a mean is subtracted first, which makes it a LayerNorm")
    return hidden


def _forms(
    value: SSAValue, rounding: KernelDType = "fp32"
) -> Iterator[tuple[SSAValue, KernelDType]]:
    """`value`, and its reshapes and casts that round at most once. Says to what."""
    yield value, rounding
    for step in users(value, core.Reshape):
        yield from _forms(step.result, rounding)
    for cast in users(value, core.Cast):
        if cast.type.dtype == "fp32":
            yield from _forms(cast.result, rounding)
        elif cast.type.dtype in KERNEL_DTYPES and rounding in ("fp32", cast.type.dtype):
            yield from _forms(cast.result, kernel_dtype(cast.result))


class _Tail(NamedTuple):
    result: SSAValue
    weight: SSAValue | None = None
    round_normed: KernelDType = "fp32"


def _scaled_by(root: SSAValue, hidden: SSAValue) -> tuple[_Tail, KernelDType]:
    """The product of `hidden` and `root`, and what the root is rounded to on its way there."""
    shape = type_of(hidden).shape
    column = (*shape[:-1], 1)
    forms = [
        (form, rounding)
        for form, rounding in _forms(root)
        if (1,) * (len(shape) - type_of(form).rank) + type_of(form).shape == column
    ]
    for form, rounding in forms:
        repeated = [op.result for op in users(form, core.Broadcast) if op.type.shape == shape]
        for factor in (form, *repeated):
            if tail := _tail(factor, hidden):
                return tail, rounding
    if any(users(form, core.Mul) for form, _ in forms):
        raise NearMiss("the root does not multiply the tensor that it was computed from")
    raise NearMiss("the root does not line up with the rows that it was computed from")


def _tail(root: SSAValue, hidden: SSAValue) -> _Tail | None:
    """Finds `hidden * root * weight`, however it is bracketed."""
    for product in users(root, core.Mul):
        factor = other_operand(product, root)
        if unwidened(factor) is hidden:
            return _weighted(product.result)
        # (hidden * weight) * root
        for x, weight in either_order(producer(unwidened(factor), core.Mul)):
            if unwidened(x) is hidden and _is_weight(weight, hidden):
                return _Tail(rounded_result(product.result), weight)
        # (root * weight) * hidden
        last = only_user(product.result, core.Mul)
        reads_hidden = last and unwidened(other_operand(last, product.result)) is hidden
        if last and reads_hidden and _is_weight(factor, hidden):
            return _Tail(rounded_result(last.result), factor)
    return None


def _weighted(normed: SSAValue) -> _Tail:
    """Takes in the weight that follows, and any rounding before it."""
    shape = type_of(normed).shape
    for value, rounding in _forms(normed):
        roundings = {rounding, kernel_dtype(normed)} - {"fp32"}
        product = only_user(value, core.Mul)
        if product and type_of(value).shape == product.type.shape == shape and len(roundings) <= 1:
            weight = other_operand(product, value)
            if _is_weight(weight, normed):
                round_normed = as_kernel_dtype(next(iter(roundings), "fp32"))
                return _Tail(rounded_result(product.result), weight, round_normed)
        if not value.has_one_use():
            break
    return _Tail(rounded_result(normed))


def _is_weight(value: SSAValue, hidden: SSAValue) -> bool:
    weight, rows = type_of(value), type_of(hidden)
    return weight.rank <= rows.rank and weight.is_per_channel(rows.shape[-1])


def _plain_weight(scale: SSAValue) -> tuple[SSAValue, KernelDType | None]:
    """For `1 + weight`, the weight and the type of that sum."""
    scale = unwidened(scale)
    for weight, one in either_order(_rounded_add(scale)):
        if constant_of(one) == 1:
            return unwidened(weight), kernel_dtype(scale)
    return scale, None


def _summands(hidden: SSAValue) -> list[SSAValue]:
    """For `x + residual` with no broadcasting, those two."""
    add = _rounded_add(hidden)
    if add and type_of(add.lhs).shape == type_of(add.rhs).shape:
        return [unwidened(add.lhs), unwidened(add.rhs)]
    return []


def _rounded_add(value: SSAValue) -> core.Add | None:
    """The addition that gave `value`, directly or through a rounding that alone reads it."""
    cast = producer(value, core.Cast)
    if cast and is_narrowing(cast) and cast.input.has_one_use():
        value = cast.input
    return producer(value, core.Add)
