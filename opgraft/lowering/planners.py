"""Which planner each family of kernels has for each op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraft.lowering import (
    decode_attention,
    gated_mlp,
    linear,
    pointwise_conv,
    rms_norm,
    rope,
    router,
)
from opgraft.lowering.footprint import excess
from opgraft.lowering.linear import lanes
from opgraft.lowering.pointwise_conv import workgroups
from opgraft.lowering.problem import CannotRun, Plan, Problem
from opgraft.targets.schema import Target

_Planners = dict[str, Callable[[Problem[Any], Any], Plan]]

_ALL_OPS: _Planners = {
    "linear": linear.plan,
    "rms_norm": rms_norm.plan,
    "rope": rope.plan,
    "router": router.plan,
    "pointwise_conv": pointwise_conv.plan,
    "gated_mlp": linear.plan,
    "decode_attention": decode_attention.plan,
}
_SHADERS: _Planners = {
    "linear": lanes.plan,
    "rms_norm": rms_norm.plan_shader,
    "rope": rope.plan_shader,
    "router": lanes.plan_router,
    "pointwise_conv": workgroups.plan,
    "gated_mlp": lanes.plan,
}
_PLANNERS: dict[str, _Planners] = {
    "cpu": _ALL_OPS,
    "triton": _ALL_OPS,
    "wgsl": _SHADERS,
    "mlir": {"gated_mlp": gated_mlp.plan},
}


def plan_by_rule(pattern: str, problem: Problem[Any], target: Target) -> Plan:
    """Raises `CannotRun`, also if the schedule would pass one of the target's limits."""
    planners = _PLANNERS[target.kernels]
    if pattern not in planners:
        raise CannotRun(f"the target has a rule for {', '.join(planners)} only")
    plan = planners[pattern](problem, target)
    traced = plan.schedule.variant_for(problem.tokens or 1)
    for variant in plan.schedule.variants:
        if fault := excess(variant, problem, target, None if variant is traced else 1):
            raise CannotRun(fault)
    return plan
