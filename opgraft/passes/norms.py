"""Matches `x * rsqrt(mean(x * x) + epsilon) * weight`, outwards from the `rsqrt`.

If x is a tensor less its mean, that is a LayerNorm, which also takes in its bias.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.norm import Norm, NormAttrs, kind_of
from opgraft.ir.op import Op
from opgraft.ir.types import KERNEL_DTYPES, KernelDType, as_kernel_dtype, type_of
from opgraft.passes.draft import Match
from opgraft.passes.epilogue import Epilogue, epilogue_of
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import (
    constant_of,
    either_order,
    is_narrowing,
    is_stored,
    kernel_dtype,
    look_through,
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


_UNBIASED = (
    "its variance divides by one less than the width, as torch's `var` and `std` do by default"
)


class _MatchNorm(MatchPass):
    repeats = True
    centred: ClassVar[bool]

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if isinstance(anchor, core.Pow) and _holds_mean_square(anchor.lhs, 2, self.centred):
            raise NearMiss("the power of its mean square is not the inverse square root")
        if not isinstance(anchor, core.Rsqrt | core.Sqrt):
            return None
        moment, epsilon = _radicand(anchor.input)
        if not moment:
            _explain_radicand(anchor.input, self.centred)
            return None
        deviations, is_variance = _deviations(moment), not isinstance(moment, core.Reduction)
        if (is_variance or bool(deviations)) != self.centred:
            return None
        if is_variance and not deviations:
            if isinstance(anchor, core.Sqrt):
                return None
            raise NearMiss("the tensor whose variance it takes is not first less its own mean")
        scaled = _normalised_tensor(moment) if isinstance(moment, core.Reduction) else None
        if isinstance(anchor, core.Sqrt):
            raise NearMiss("the root is changed before it divides; epsilon must be inside it")
        require_kernel_dtype(anchor.result)
        if epsilon and not type_of(epsilon).is_scalar:
            raise NearMiss(f"epsilon is {type_of(epsilon).text}, not one number")

        scaled = deviations.result if deviations else scaled
        assert scaled is not None
        hidden = unwidened(deviations.lhs) if deviations else scaled
        tail, round_root = _scaled_by(anchor.result, scaled, hidden)
        weight, one_plus_weight = _plain_weight(tail.weight) if tail.weight else (None, None)
        bias = _bias(tail.result, build) if deviations else Epilogue((), [], tail.result)
        fixed_epsilon = constant_of(epsilon) if epsilon else 0.0
        others = [weight, unwidened(epsilon) if epsilon and fixed_epsilon is None else None]
        given = [*filter(None, others), *bias.operands]
        # The sum becomes a result, so no operand may be computed from it.
        summands = _summands(hidden) if all(map(is_stored, given)) else []
        attrs = NormAttrs(
            dtype=kernel_dtype(tail.result),
            epsilon=fixed_epsilon,
            residual=kernel_dtype(hidden) if summands else None,
            weight=weight is not None,
            one_plus_weight=one_plus_weight,
            round_root=round_root,
            round_normed=tail.round_normed,
            centred=self.centred,
            epilogue=bias.steps,
        )
        results = [bias.result, hidden] if summands else [bias.result]
        return Match(kind_of(attrs), attrs, [*(summands or [hidden]), *given], results)


@dataclass(frozen=True)
class MatchRmsNorm(_MatchNorm):
    name, pattern, centred = "match-rms-norm", "rms_norm", False


@dataclass(frozen=True)
class MatchLayerNorm(_MatchNorm):
    name, pattern, centred = "match-layer-norm", "layer_norm", True


def _terms(value: SSAValue) -> list[tuple[SSAValue, SSAValue | None]]:
    """Each way to read it as `term + epsilon`, or as a bare term."""
    value = unshaped(value)
    spellings = [*either_order(producer(value, core.Add)), (value, None)]
    return [(unshaped(term), epsilon) for term, epsilon in spellings]


def _radicand(value: SSAValue) -> tuple[Op[Any] | None, SSAValue | None]:
    """The reduction or the variance, and any epsilon that is added to it."""
    for term, epsilon in _terms(value):
        op = producer(term, core.Computation)
        if isinstance(op, core.Reduction | core.Variance) or (op and _variance_input(op)):
            return op, epsilon
    return None, None


def _explain_radicand(value: SSAValue, centred: bool) -> None:
    """Raises `NearMiss` if it is nearly that of a norm."""
    for term, _ in _terms(value):
        step = producer(term, (core.Opaque, core.Computation))
        what = step.attrs.op if isinstance(step, core.Opaque) else step.name if step else ""
        if step and centred and what.startswith("var.") and users(step.operands[0], core.Sub):
            raise NearMiss(_UNBIASED + ", or is over another axis than the last")
        if step and any(_holds_mean_square(v, 3, centred) for v in step.operands):
            what = "clamping" if isinstance(step, core.Max | core.Min) else what
            raise NearMiss(f"the mean passes through {what} on its way to the root")


def _mean_of(value: SSAValue) -> core.Mean | None:
    """If it lines up with the rows that it was taken over."""
    value = look_through(unwidened(value), core.Broadcast)
    mean = producer(unshaped(value), core.Mean)
    return mean if mean and mean.type.shape == type_of(value).shape else None


def _variance_input(op: Op[Any]) -> SSAValue | None:
    """The x of a variance, also if that is `mean(x * x) - mean(x) ** 2`."""
    if not isinstance(op, core.Sub):
        return unwidened(op.input) if isinstance(op, core.Variance) else None
    squares, square = _mean_of(op.lhs), producer(op.rhs, core.Square)
    mean = _mean_of(square.input) if square else None
    each = producer(unwidened(squares.input), core.Square) if squares else None
    if not (squares and mean and each) or unwidened(each.input) is not unwidened(mean.input):
        return None
    over_rows = squares.attrs.axes == mean.attrs.axes == (op.type.rank - 1,)
    return unwidened(mean.input) if over_rows else None


def _deviations(moment: Op[Any]) -> core.Sub | None:
    """The `x - mean(x)` whose mean square it is."""
    if isinstance(moment, core.Reduction):
        square = producer(unwidened(moment.input), core.Square)
        found = producer(unwidened(square.input), core.Sub) if square else None
        return found if found and _centres(found, moment.attrs.axes) else None
    x = _variance_input(moment)
    assert x is not None
    forms = [x, *(cast.result for cast in users(x, core.Cast) if unwidened(cast.result) is x)]
    differences = (op for form in forms for op in users(form, core.Sub) if op.lhs is form)
    axes = (type_of(x).rank - 1,)
    return next((op for op in differences if _centres(op, axes) and users(op.result, Op)), None)


def _centres(difference: core.Sub, axes: tuple[int, ...]) -> bool:
    mean = _mean_of(difference.rhs)
    is_own = mean and unwidened(mean.input) is unwidened(difference.lhs)
    return bool(mean and is_own and mean.attrs.axes == axes)


def _bias(value: SSAValue, build: CoreBuilder) -> Epilogue:
    found = epilogue_of(value, -1, build, most=1, of_a_norm=True)
    adds = found.steps and found.steps[0].kind == "add" and type_of(found.operands[0]).rank == 1
    return found if adds else Epilogue((), [], value)


def _holds_mean_square(value: SSAValue, steps: int, centred: bool) -> bool:
    """Whether a few steps lead to it from a mean or a sum of squares: of deviations, or not."""
    if mean := producer(unshaped(value), core.Reduction):
        is_square = bool(producer(unwidened(mean.input), core.Square))
        return is_square and bool(_deviations(mean)) == centred
    step = producer(unshaped(value), _NEAR_THE_MEAN) if steps else None
    return bool(step and any(_holds_mean_square(v, steps - 1, centred) for v in step.operands))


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


def _scaled_by(root: SSAValue, hidden: SSAValue, source: SSAValue) -> tuple[_Tail, KernelDType]:
    """The product of `hidden` and `root`, and what the root is rounded to on its way there."""
    adding = producer(source, Norm)
    is_shared = bool(users(source, Norm) or (adding and source is not adding.result))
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
            if tail := _tail(factor, hidden, is_shared):
                return tail, rounding
    if any(users(form, core.Mul) for form, _ in forms):
        raise NearMiss("the root does not multiply the tensor that it was computed from")
    raise NearMiss("the root does not line up with the rows that it was computed from")


def _tail(root: SSAValue, hidden: SSAValue, is_shared: bool) -> _Tail | None:
    """Finds `hidden * root * weight`, however it is bracketed."""
    for product in users(root, core.Mul):
        factor = other_operand(product, root)
        if unwidened(factor) is hidden:
            return _weighted(product.result, is_shared)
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


def _weighted(normed: SSAValue, is_shared: bool) -> _Tail:
    """Takes in the weight that follows, and any rounding before it.

    Exporters let norms of one tensor share all but their weights. Each of those is a site.
    """
    shape, is_private, tails = type_of(normed).shape, True, list[_Tail]()
    for value, rounding in _forms(normed):
        roundings, is_private = (
            {rounding, kernel_dtype(normed)} - {"fp32"},
            is_private and value.has_one_use(),
        )
        for product in users(value, core.Mul):
            weight, fits = other_operand(product, value), type_of(value).shape == product.type.shape
            if (
                fits
                and product.type.shape == shape
                and len(roundings) <= 1
                and _is_weight(weight, normed)
            ):
                round_normed = as_kernel_dtype(next(iter(roundings), "fp32"))
                tail = _Tail(rounded_result(product.result), weight, round_normed)
                if is_private:
                    return tail
                tails += [tail] * is_stored(_plain_weight(weight)[0])
    return tails[0] if len(tails) > (not is_shared) else _Tail(rounded_result(normed))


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
