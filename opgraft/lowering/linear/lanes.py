"""Plans linear layers for Vulkan and WebGPU. A row of lanes shares out the input channels."""

from __future__ import annotations

from typing import Any

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.linear import LaneSplit
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.schedule import QUAD, QUAD_BYTES
from opgraft.lowering.linear.weight import weight_of
from opgraft.lowering.plan import Plan, by_tokens, dispatch_limits, threads_within
from opgraft.lowering.rms_norm import require_plain
from opgraft.targets.schema import VulkanTarget


def plan(problem: Problem[Any], target: VulkanTarget) -> Plan:
    limits, preferences, weight = target.limits, target.preferences.rows, weight_of(problem)
    require_plain(problem.attrs.norm)
    if problem.attrs.shared_norm:
        raise CannotRun("the shaders store no norm's result")
    quads, room = ceil_div(weight.in_features, QUAD), limits.shared_bytes // QUAD_BYTES
    # At the end, the stage holds each thread's sums.
    threads = threads_within(min(preferences.threads, room // weight.rows_per_channel), limits)
    lanes = min(preferences.lanes, threads, power_of_two_at_least(quads))
    rows = power_of_two_at_most(min(threads // lanes, limits.workgroup_size[1]))
    tallest = power_of_two_at_most(
        min(preferences.tile_tokens, room // (lanes * rows * weight.rows_per_channel))
    )

    def kernel(tokens: int) -> LaneSplit:
        tile = tokens, rows * QUAD
        block_k = min(power_of_two_at_most(room / tokens), quads) * QUAD
        return LaneSplit(
            tile, workgroup_x=lanes, workgroup_y=rows, block_k=block_k, **dispatch_limits(limits)
        )

    schedule = by_tokens(problem, kernel, tallest)
    reason = f"{lanes} lanes share out each weight row, and the tokens are in workgroup memory"
    return Plan(schedule, True, reason, preferences.max_tokens)


def plan_router(problem: Problem[Any], target: VulkanTarget) -> Plan:
    """Its weight is small, so reading it again for each token tile costs little."""
    return plan(problem, target)._replace(max_tokens=None)
