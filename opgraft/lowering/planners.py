"""The planner that each op has for each family of kernels. A user's pattern adds a row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from opgraft.declarations.kernel import KERNELS, Kernel, Space, kernel_for
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.schedule import Schedule
from opgraft.ir.weights import Quantised
from opgraft.lowering import (
    decode_attention,
    gated_mlp,
    linear,
    pointwise_conv,
    rms_norm,
    rope,
    routed_experts,
    router,
)
from opgraft.lowering.linear import lanes
from opgraft.lowering.linear.quantised import is_quantised
from opgraft.lowering.plan import Plan
from opgraft.lowering.pointwise_conv import workgroups
from opgraft.targets.schema import Target

Planner = Callable[[Problem[Any], Any], Plan]
_ALTERNATIVES: dict[str, Callable[[Problem[Any], Any, int], list[Kernel]]] = {
    "linear": linear.alternatives,
    "gated_mlp": linear.alternatives,
    "router": router.alternatives,
}
"""For ops that have more than one kernel in a family."""


def _row(cpu_and_triton: Planner, **others: Planner) -> dict[str, Planner]:
    return {"cpu": cpu_and_triton, "triton": cpu_and_triton, **others}


PLANNERS: dict[str, Mapping[str, Planner]] = {
    "linear": _row(linear.plan, wgsl=lanes.plan),
    "rms_norm": _row(rms_norm.plan, wgsl=rms_norm.plan_shader),
    "centred_norm": _row(rms_norm.plan),
    "rope": _row(rope.plan, wgsl=rope.plan_shader),
    "router": _row(router.plan, wgsl=lanes.plan_router),
    "pointwise_conv": _row(pointwise_conv.plan, wgsl=workgroups.plan),
    "gated_mlp": _row(linear.plan, wgsl=lanes.plan, mlir=gated_mlp.plan),
    "decode_attention": _row(decode_attention.plan),
    "decode_cross_attention": _row(decode_attention.plan),
    "cached_attention": {"cpu": decode_attention.plan_node},
    "routing": _row(routed_experts.plan_routing),
    "routed_experts": _row(routed_experts.plan),
}


def plan_by_rule(pattern: str, problem: Problem[Any], target: Target) -> Plan:
    """Raises `CannotRun`, also if the schedule would pass one of the target's limits."""
    family = target.kernels
    if family not in PLANNERS[pattern]:
        others = (other for other in PLANNERS if (family, other) in KERNELS)
        raise CannotRun(f"the target has a rule for {', '.join(others)} only")
    kinds = KERNELS.get((family, pattern), {}).values()
    if is_quantised(problem) and not any(Quantised in kind.formats for kind in kinds):
        raise CannotRun(f"the {family} kernels read no quantised weight")
    plan = PLANNERS[pattern][family](problem, target)
    traced = plan.schedule.variant_for(problem.tokens or 1)
    attrs = problem.stored_as(plan.schedule.storage).attrs
    for variant in plan.schedule.variants:
        kernel, tokens = kernel_for(family, pattern, variant), None if variant is traced else 1
        if fault := kernel.unreadable(attrs) or kernel.excess(problem, target, tokens):
            raise CannotRun(fault)
    return plan


def spaces(
    pattern: str, problem: Problem[Any], ruled: Schedule, tokens: int, target: Target
) -> list[Space]:
    """Of the kernels that can be tuned. The first is that of the rule's for `tokens`."""
    first = kernel_for(target.kernels, pattern, ruled.variant_for(tokens))
    if not first.knobs(problem, target):
        return []
    others = _ALTERNATIVES[pattern](problem, target, tokens) if pattern in _ALTERNATIVES else []
    attrs = problem.stored_as(ruled.storage).attrs
    kernels = [first, *(k for k in others if k.name != first.name and not k.unreadable(attrs))]
    return [Space(kernel, problem.at(tokens), target) for kernel in kernels]
