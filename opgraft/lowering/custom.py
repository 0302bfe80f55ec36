"""Asks a user's planner, in terms that stay the same from release to release."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from opgraft.ir.fused.custom import CustomOp
from opgraft.ir.schedule import UNTILED, Schedule, Variant
from opgraft.lowering import problem as ours
from opgraft.lowering.descriptor import Target


class Operand(NamedTuple):
    dtype: str
    """`bf16`, `fp16` or `fp32`."""
    shape: tuple[int | None, ...]
    """None is a size that can change from call to call."""
    traced_shape: tuple[int | None, ...]
    """For tuning only. None is a size that depends on data."""
    is_dense: bool
    """Whether its last axis was traced as contiguous. If not, it is copied in each call."""


class Problem(NamedTuple):
    operands: Mapping[str, Operand]
    numbers: Mapping[str, float]
    dtype: str
    """Of the result."""
    tokens: int | None
    """The product of the result's leading axes, as it was traced."""
    call_overhead_us: float
    stands_alone: bool
    """Whether Inductor could not have merged the site into a neighbour's kernel."""
    recomputes: bool
    """Whether something else reads an inner value, which is then computed twice."""


class Choice(NamedTuple):
    """That a kernel can run a site, with what parameters, and whether it should."""

    params: Mapping[str, int]
    pays: bool
    reason: str
    max_tokens: int | None = None
    """It pays only up to this count. A dynamic one gets a guard."""


def plan(op: CustomOp, problem: ours.Problem[Any], target: Target) -> ours.Plan:
    definition, name = op.definition, op.pattern()
    if target.kernels not in definition.kernels:
        raise ours.CannotRun(f"it has no kernel for {target.kernels} targets")
    operands = {
        key: Operand(o.dtype, op.attrs.operands[key], o.shape, _is_dense(o))
        for key, o in problem.operands.items()
    }
    costs = problem.tokens, problem.call_overhead_us, problem.stands_alone, op.attrs.recomputes
    choice = definition.planner(Problem(operands, op.attrs.numbers, op.attrs.dtype, *costs), target)
    if not isinstance(choice, Choice):
        raise TypeError(f"the planner of {name} returned {choice!r}, and not a Choice")
    for key, value in choice.params.items():
        if key in (*operands, *op.attrs.numbers, "out"):
            raise ValueError(f"the planner of {name} gave a param the name of an argument: {key}")
        if type(value) is not int:
            raise TypeError(f"the planner of {name} gave {key} as {value!r}: params are integers")
    schedule = Schedule(target.kernels, (Variant(name, UNTILED, dict(choice.params)),))
    return ours.Plan(schedule, bool(choice.pays), choice.reason or "no reason", choice.max_tokens)


def _is_dense(operand: ours.Operand) -> bool:
    return operand.shape[-1:] in ((), (1,)) or operand.contiguous_axis == len(operand.shape) - 1
