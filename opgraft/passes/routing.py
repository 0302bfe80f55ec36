"""Matches a top-k whose ids go to experts, with the steps before and after it that kernels have.

A step that they lack stays the host's, with all that is further from the top-k.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.routed_experts import RoutedExperts
from opgraft.ir.fused.routing import GroupLimit, Routing, RoutingAttrs, RoutingStep
from opgraft.ir.op import Op, host_ids
from opgraft.ir.types import KERNEL_DTYPES, type_of
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import (
    any_escapes,
    constant_of,
    either_order,
    is_narrowing,
    is_stored,
    is_widening,
    kernel_dtype,
    look_through,
    only_user,
    other_operand,
    producer,
    readers_of,
    softmax_input,
    unshaped,
    unwidened,
    users,
)

_MOST_STEPS = 8


@dataclass(frozen=True)
class MatchRouting(MatchPass):
    name = "match-routing"
    pattern = "routing"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if not isinstance(anchor, core.TopK | core.Opaque):
            return None
        readers = _experts_of(anchor.result)
        if isinstance(anchor, core.Opaque) and RoutedExperts in map(type, readers):
            raise NearMiss("its ids do not come straight from a top-k")
        if not isinstance(anchor, core.TopK) or not readers:
            return None
        choice = anchor.input
        require_kernel_dtype(choice)
        # The host's own top-k must go, since its values need not be in the order of our ids.
        gathers = [op for op in users(anchor.result, core.Gather) if host_ids(op.result)]
        gathers.sort(key=lambda op: op.operands[0] is not choice)
        if not gathers:
            raise NearMiss("no weight is taken from the scores of the experts that it chose")
        limiting = producer(choice, core.KeepGroups)
        biased, taken = limiting.operands[0] if limiting else choice, gathers[0].operands[0]
        scores, bias = _without_bias(biased)
        if taken is not choice and unshaped(taken) is not unshaped(scores):
            scores, bias = biased, None
            if unshaped(taken) is not unshaped(scores):
                raise NearMiss("it weighs by other scores than it chooses by, and not for a bias")

        x, scoring = _scoring(scores)
        weights, weighting, scales = _weighting(gathers[0].result, anchor.result)
        require_kernel_dtype(weights)
        attrs = RoutingAttrs(
            anchor.attrs.count,
            kernel_dtype(weights),
            scoring,
            kernel_dtype(biased) if bias else None,
            _limit(limiting) if limiting else None,
            taken is choice and bool(bias or limiting),
            weighting,
        )
        shape = type_of(choice).shape
        tables = (build.reshape(unshaped(table), shape[-1:]) for table in (bias, scales) if table)
        return Match(Routing, attrs, [build.reshape(x, shape), *tables], [anchor.result, weights])


def _experts_of(ids: SSAValue) -> list[Operation]:
    """The ops that take it as their ids, in any shape."""
    found: list[Operation] = [op for op in users(ids, core.IndexedMatmul) if op.operands[-1] is ids]
    found += (op for op in users(ids, RoutedExperts) if op.named_operands["ids"] is ids)
    return found + [op for view in users(ids, core.Reshape) for op in _experts_of(view.result)]


def _without_bias(value: SSAValue) -> tuple[SSAValue, SSAValue | None]:
    for scores, bias in either_order(producer(look_through(value, core.Reshape), core.Add)):
        experts = type_of(value).shape[-1]
        fits = type_of(bias).is_per_channel(experts) and type_of(scores).shape[-1:] == (experts,)
        if fits and is_stored(bias):
            return scores, bias
    return value, None


def _scoring(scores: SSAValue) -> tuple[SSAValue, tuple[RoutingStep, ...]]:
    """The logits, and the step from them to the scores if it is known."""
    experts, scores = type_of(scores).shape[-1], unshaped(scores)
    rounding = producer(scores, core.Cast)
    value = rounding.input if rounding and is_narrowing(rounding) else scores
    if type_of(value).dtype in KERNEL_DTYPES and type_of(value).rank:
        if sigmoid := producer(value, core.Sigmoid):
            return unwidened(sigmoid.input), (RoutingStep("sigmoid", kernel_dtype(scores)),)
        if (logits := softmax_input(value)) and type_of(logits).shape[-1] == experts:
            return unwidened(logits), (RoutingStep("softmax", kernel_dtype(scores)),)
    return scores, ()


def _limit(op: core.KeepGroups) -> GroupLimit:
    choice, kept = op.operands
    top, best = producer(kept, core.TopK), 1
    totals = producer(unshaped(top.input), (core.Sum, core.Amax)) if top else None
    grouped = totals.input if totals else choice
    if isinstance(totals, core.Sum):
        gather = producer(grouped, core.Gather)
        inner = producer(gather.operands[1], core.TopK) if gather else None
        if gather and inner and inner.input is gather.operands[0]:
            grouped, best = inner.input, inner.attrs.count
        else:
            best = int(type_of(grouped).shape[-1])
    shape = type_of(grouped).shape
    is_by_group = shape[-2:-1] == (op.attrs.count,) and unshaped(grouped) is unshaped(choice)
    if not (top and totals and is_by_group and totals.attrs.axes == (len(shape) - 1,)):
        raise NearMiss("a group does not score the sum of its best experts")
    require_kernel_dtype(totals.result)
    return GroupLimit(op.attrs, top.attrs.count, best, kernel_dtype(totals.result))


def _weighting(
    value: SSAValue, ids: SSAValue
) -> tuple[SSAValue, tuple[RoutingStep, ...], SSAValue | None]:
    """The last weights that nothing else needs a step of, their steps, and any table of scales."""
    steps, scales = list[RoutingStep](), None
    found: tuple[SSAValue, tuple[RoutingStep, ...], SSAValue | None] = value, (), None
    while len(steps) < _MOST_STEPS:
        cast, product = only_user(value, core.Cast), only_user(value, core.Mul)
        take = producer(unwidened(other_operand(product, value)), core.Take) if product else None
        if cast and (is_widening(cast) or is_narrowing(cast)):
            value = cast.result
            if is_narrowing(cast):
                last = steps.pop() if steps and steps[-1].dtype == "fp32" else None
                steps.append(
                    replace(last or RoutingStep("scale", "fp32", 1), dtype=kernel_dtype(value))
                )
        elif product and take and not scales and _scales_each(take, ids):
            value, scales = product.result, take.operands[0]
            steps.append(RoutingStep("scale_each", kernel_dtype(value)))
        elif step := _step_after(value):
            value = step[0]
            steps.append(step[1])
        else:
            break
        found = (value, tuple(steps), scales) if host_ids(value) else found
    return found


def _scales_each(take: core.Take, ids: SSAValue) -> bool:
    table, own = take.operands
    experts = type_of(ids.owner.operands[0]).shape[-1:]  # type: ignore[union-attr]
    return own is ids and is_stored(table) and type_of(table).shape == experts


def _step_after(value: SSAValue) -> tuple[SSAValue, RoutingStep] | None:
    dtype = kernel_dtype(value)
    if sigmoid := only_user(value, core.Sigmoid):
        return sigmoid.result, RoutingStep("sigmoid", dtype)
    op = only_user(value, (core.Mul, core.Div))
    number = constant_of(other_operand(op, value)) if op else None
    if op and number and (isinstance(op, core.Mul) or op.lhs is value):
        factor = number if isinstance(op, core.Mul) else 1 / number
        return op.result, RoutingStep("scale", dtype, factor)
    powers = [op for shifted in users(value, core.Sub) for op in users(shifted.result, core.Exp)]
    for source in (value, *(power.result for power in powers)):
        for quotient in users(source, core.Div):
            is_softmax = softmax_input(quotient.result) is value
            step = RoutingStep("softmax", dtype) if is_softmax else _normalising(quotient, value)
            if step and _stays_inside(value, quotient):
                return quotient.result, step
    return None


def _stays_inside(value: SSAValue, last: core.Div) -> bool:
    """Whether all that reads it leads to `last`, and rounds to no other type on the way."""
    between = readers_of([use.operation for use in value.uses], up_to=last)
    dtypes = {op.type.dtype for op in between if isinstance(op, core.Cast)}
    return not any_escapes(between) and dtypes <= {"fp32", last.type.dtype}


def _normalising(quotient: core.Div, value: SSAValue) -> RoutingStep | None:
    """`value / max(sum(value) + number, least)`."""
    divisor, numbers = quotient.rhs, dict[type, float]()
    for kind in (core.Max, core.Add):
        op = producer(look_through(divisor, (core.Reshape, core.Cast)), kind)
        for rest, other in either_order(op):
            if (number := constant_of(other)) is not None:
                divisor, numbers[kind] = rest, number
    total = producer(look_through(divisor, (core.Reshape, core.Cast)), core.Sum)
    shape = type_of(value).shape
    if not total or quotient.lhs is not value or type_of(quotient.rhs).shape != (*shape[:-1], 1):
        return None
    if unwidened(total.input) is not value or total.attrs.axes != (len(shape) - 1,):
        return None
    return RoutingStep(
        "normalise", kernel_dtype(value), numbers.get(core.Add, 0), numbers.get(core.Max)
    )
