"""Gives each fused op a schedule, or declines it. Either way its remark says why."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from opgraft.declarations.problem import CannotRun, Operand, Problem
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.routing import Routing
from opgraft.ir.host import Facts
from opgraft.ir.schedule import Schedule
from opgraft.ir.types import static_size, type_of
from opgraft.lowering.plan import Plan
from opgraft.lowering.planners import plan_by_rule
from opgraft.lowering.tuning.entries import TUNED, tuned
from opgraft.lowering.tuning.file import Tuning
from opgraft.passes.draft import Veto
from opgraft.passes.fusion import fuse
from opgraft.passes.values import users
from opgraft.pipeline.options import Options
from opgraft.targets.catalog import load_target
from opgraft.targets.schema import CpuTarget, GpuTarget, Target

_HOST_MERGES_NOTHING = (core.Input, core.Output, core.Matmul, core.Conv, FusedOp)
_TURNED_OFF = "turned off by the option `disable`"


class _Decision(NamedTuple):
    schedule: Schedule | None
    reason: str
    saved_us: float = 0


def lower(
    module: ModuleOp, target: Target, options: Options, facts: Facts
) -> dict[FusedOp[Any], float]:
    """Returns the microseconds that each op is estimated to save."""
    savings = {}
    for op in module.ops:
        if isinstance(op, FusedOp):
            op.schedule, reason, savings[op] = _decide(op, target, options, facts)
            inside = f"{_TURNED_OFF}, but it is a part of a {op.site_pattern()}, which is not"
            op.remarks = tuple(
                replace(
                    r, reason=inside if op.schedule and r.pattern in options.disable else reason
                )
                for r in op.site_remarks()
            )
    return savings


def veto(target: Target, options: Options, facts: Facts) -> Veto:
    """Tells the fusion pass why `lower` would decline a merged op."""
    always = dataclasses.replace(options, policy="always")

    def reason_against(op: FusedOp[Any], /, for_now: bool = False) -> str | None:
        # A layer that is turned off may still be a part of a gated MLP that is not.
        neighbours = {remark.pattern for remark in op.site_remarks()} - {"linear"}
        if not neighbours.isdisjoint(options.disable):
            return _TURNED_OFF
        schedule, reason, _ = _decide(op, target, always if for_now else options, facts)
        return None if schedule else reason

    return reason_against


@dataclass(frozen=True)
class _WithoutHost(ModulePass):
    """A step that needs a target, for IR that has no host."""

    target: str
    policy: str = "profitable"
    replayed: bool = False
    """Stands for CUDA graphs."""

    def setting(self) -> tuple[Target, Options, Facts]:
        facts = Facts()
        facts.cuda_graphs = self.replayed
        return load_target(self.target), Options.parse({"policy": self.policy}), facts


class Fuse(_WithoutHost):
    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        fuse(op, veto(*self.setting()))


class Lower(_WithoutHost):
    name = "lower"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower(op, *self.setting())


def plan_for(op: FusedOp[Any], problem: Problem[Any], target: Target, tuning: Tuning) -> Plan:
    """A tuned entry for the exact problem, or else the descriptor's rule. Raises `CannotRun`."""
    return tuned(op.pattern(), problem, target, plan_by_rule(op.pattern(), problem, target), tuning)


def _decide(op: FusedOp[Any], target: Target, options: Options, facts: Facts) -> _Decision:
    if op.site_pattern() in options.disable:
        return _Decision(None, _TURNED_OFF)
    if obstacle := facts.obstacle(op):
        return _Decision(None, obstacle)
    if facts.own_ops:
        return _Decision(Schedule("host", ()), "ONNX has a standard op for it")
    try:
        plan = plan_for(op, problem_of(op, target, options, facts), target, options.tuning)
    except CannotRun as refusal:
        return _Decision(None, str(refusal))
    selected, reason = select(op, plan, options, facts)
    is_by_estimate = selected and reason.startswith(plan.reason)
    return _Decision(plan.schedule if selected else None, reason, plan.saved_us * is_by_estimate)


def select(op: FusedOp[Any], plan: Plan, options: Options, facts: Facts) -> tuple[bool, str]:
    """Whether a plan that can run should, and why."""
    if options.policy == "always":
        is_tuned = ", and it is tuned" * (plan.rule == TUNED)
        return True, f"the policy is `always`{is_tuned}{plan.caveat}"
    # A count at which an entry contradicts the rule gets a graph of its own.
    exceptions = [
        count
        for count, (profitable, _) in plan.timed.items()
        if profitable != plan.is_profitable_at(count)
    ]
    tokens, caveat = facts.typical_size(op.token_dims), plan.caveat
    if exceptions and not facts.set_apart(op.token_dims, exceptions):
        caveat += ". No guard can set its tuned token counts apart, so the rule decides"
    elif tokens in exceptions:
        profitable, reason = plan.timed[tokens]
        return profitable, reason + caveat
    selected, reason = _by_rule(op, plan, tokens, facts)
    profitable, timed = plan.timed.get(tokens or 0, (selected, reason))
    return selected, (timed if profitable == selected else reason) + caveat


def _by_rule(op: FusedOp[Any], plan: Plan, tokens: int | None, facts: Facts) -> tuple[bool, str]:
    bound = plan.max_tokens
    # Asked last, and only of a profitable op, since the answer may cost the graph a guard.
    within = bound is None or (plan.profitable and facts.assume_at_most(op.token_dims, bound))
    if bound is not None and tokens is not None and tokens > bound:
        theirs = f"{facts.framework}'s own kernel"
        return False, f"it has {tokens} tokens, and {theirs} is used past {bound}"
    if plan.profitable and not within:
        return False, f"the token count is dynamic, and cannot be held to {bound} by a guard"
    return plan.profitable, plan.reason


def problem_of(op: FusedOp[Any], target: Target, options: Options, facts: Facts) -> Problem[Any]:
    # On a CPU, a router joins the replay of the calls around it, which it would otherwise end.
    is_free = _feeds_routing(op.result) if isinstance(target, CpuTarget) else facts.cuda_graphs
    overhead_us = (
        target.preferences.call_overhead_us if isinstance(target, CpuTarget | GpuTarget) else 0
    )
    return Problem(
        attrs=op.attrs,
        operands={name: _operand(value, facts) for name, value in op.named_operands.items()},
        tokens=facts.typical_size(op.token_dims),
        static_tokens=static_size(op.token_dims) is not None,
        call_overhead_us=0 if is_free else overhead_us,
        stands_alone=all(map(_ends_a_kernel, op.operands))
        and _starts_kernels(op.result)
        and not facts.reorders_result(op),
        may_approximate=options.approximate,
        node_by_node=facts.node_by_node,
        max_compute_units=options.max_compute_units,
        copies_to_update=facts.copies_to_update(op),
        framework=facts.framework,
    )


def _operand(value: SSAValue, facts: Facts) -> Operand:
    type_ = type_of(value)
    shape = tuple(facts.typical_size([dim]) for dim in type_.shape)
    return Operand(
        type_.dtype,
        shape,
        shape == type_.shape,
        facts.contiguous_axis(value),
        isinstance(_viewed(value).owner, core.Parts),
        facts.constant(value),
    )


def _viewed(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, core.VIEWS):
        value = value.owner.operands[0]
    return value


def _feeds_routing(value: SSAValue) -> bool:
    reshaped = (op.result for op in users(value, core.Reshape))
    return bool(users(value, Routing)) or any(map(_feeds_routing, reshaped))


def _ends_a_kernel(value: SSAValue) -> bool:
    """Whether it would be written to memory even if nothing were grafted."""
    return isinstance(_viewed(value).owner, _HOST_MERGES_NOTHING)


def _starts_kernels(value: SSAValue) -> bool:
    """Whether all that read it would read it from memory even if nothing were grafted."""
    return all(
        _starts_kernels(user.results[0])
        if isinstance(user, core.VIEWS)
        else isinstance(user, _HOST_MERGES_NOTHING)
        for user in (use.operation for use in value.uses)
    )
