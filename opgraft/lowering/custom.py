"""Asks a user's planner, in terms that stay the same from release to release."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opgraft.declarations import problem as ours
from opgraft.ir.fused.custom import CustomOp
from opgraft.ir.schedule import UNTILED, Schedule, Variant
from opgraft.lowering.plan import Plan
from opgraft.targets.schema import Target


class PatternError(TypeError):
    """A user's planner or kernel breaks its contract. The message names the pattern."""


class Operand(NamedTuple):
    """A tensor argument of the formula, at one site."""

    dtype: str
    """`bf16`, `fp16` or `fp32`."""
    shape: tuple[int | None, ...]
    """None is a size that can change from call to call."""
    traced_shape: tuple[int | None, ...]
    """For tuning only. None is a size that depends on data."""
    is_dense: bool
    """Whether its last axis was traced as contiguous. If not, it is copied in each call."""


class Problem(NamedTuple):
    """What a planner is told about a site."""

    operands: Mapping[str, Operand]
    """The tensor arguments, by name."""
    numbers: Mapping[str, float]
    """The `float` arguments, by name."""
    dtype: str
    """Of the result."""
    tokens: int | None
    """The product of the result's leading axes, as it was traced."""
    call_overhead_us: float
    """What a call costs in Python. It is 0 under CUDA graphs."""
    stands_alone: bool
    """Whether Inductor could not have merged the site into a neighbour's kernel."""
    recomputes: bool
    """Whether something else reads an inner value, which is then computed twice."""


class Choice(NamedTuple):
    """That a kernel can run a site, with what parameters, and whether it should."""

    params: Mapping[str, int]
    """The kernel gets them by name."""
    pays: bool
    """Whether the default policy grafts it."""
    reason: str
    """Why, for the report."""
    max_tokens: int | None = None
    """It pays only up to this count. A dynamic one gets a guard."""


def plan(kind: type[CustomOp], problem: ours.Problem[Any], target: Target) -> Plan:
    definition, name, attrs = kind.definition, kind.pattern(), problem.attrs
    if target.kernels not in definition.kernels:
        raise ours.CannotRun(f"it has no kernel for {target.kernels} targets")
    operands = {
        key: Operand(o.dtype, attrs.operands[key], o.shape, _is_dense(o))
        for key, o in problem.operands.items()
    }
    costs = problem.tokens, problem.call_overhead_us, problem.stands_alone, attrs.recomputes
    try:
        choice = definition.planner(Problem(operands, attrs.numbers, attrs.dtype, *costs), target)
    except ours.CannotRun:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise PatternError(f"the planner of {name} raised {cause}") from error
    if not isinstance(choice, Choice):
        raise PatternError(f"the planner of {name} returned {choice!r}, and not a Choice")
    for key, value in choice.params.items():
        if key in (*operands, *attrs.numbers, "out"):
            raise PatternError(f"the planner of {name} gave a param an argument's name: {key}")
        if type(value) is not int:
            raise PatternError(f"the planner of {name} gave {key} as {value!r}, not an integer")
    named = (*operands, *attrs.numbers, *choice.params, "out")
    kernel = definition.kernels[target.kernels]
    require_takes(f"the {target.kernels} kernel of {name}", kernel, named=named)
    schedule = Schedule(target.kernels, (Variant(name, UNTILED, dict(choice.params)),))
    return Plan(schedule, bool(choice.pays), choice.reason or "no reason", choice.max_tokens)


def require_takes(
    subject: str,
    function: Callable[..., object],
    positional: Sequence[str] = (),
    named: Sequence[str] = (),
    and_more: bool = False,
) -> None:
    """`and_more` is for a kernel whose `params` are not known yet."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # It is written in C.
    try:
        (signature.bind_partial if and_more else signature.bind)(
            *positional, **dict.fromkeys(named)
        )
    except TypeError as error:
        given = ", ".join((*positional, *named))
        raise PatternError(f"{subject} is given {given}, and takes {signature}: {error}") from None


def _is_dense(operand: ours.Operand) -> bool:
    return operand.shape[-1:] in ((), (1,)) or operand.contiguous_axis == len(operand.shape) - 1
