"""Plans linear layers for Vulkan and WebGPU. A row of lanes shares out the input channels."""

from __future__ import annotations

from typing import Any

from opgraft.ir.schedule import QUAD, QUAD_BYTES, Schedule, Variant
from opgraft.lowering.linear.weight import weight_of
from opgraft.lowering.problem import Plan, Problem
from opgraft.lowering.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.lowering.shaders import dispatch_limits, threads_within
from opgraft.lowering.tokens import by_tokens
from opgraft.targets.schema import VulkanTarget


def plan(problem: Problem[Any], target: VulkanTarget) -> Plan:
    limits, preferences, weight = target.limits, target.preferences.rows, weight_of(problem)
    quads, room = ceil_div(weight.in_features, QUAD), limits.shared_bytes // QUAD_BYTES
    # At the end, the stage holds each thread's sums.
    threads = threads_within(min(preferences.threads, room // weight.rows_per_channel), limits)
    lanes = min(preferences.lanes, threads, power_of_two_at_least(quads))
    rows = power_of_two_at_most(min(threads // lanes, limits.workgroup_size[1]))
    tallest = power_of_two_at_most(
        min(preferences.tile_tokens, room // (lanes * rows * weight.rows_per_channel))
    )

    def variant(tokens: int) -> Variant:
        depth = min(power_of_two_at_most(room / tokens), quads) * QUAD
        params = {"workgroup_x": lanes, "workgroup_y": rows, "depth": depth}
        return Variant("lane_split", (tokens, rows * QUAD), params | dispatch_limits(limits))

    schedule = Schedule("wgsl", by_tokens(problem, variant, tallest))
    reason = f"{lanes} lanes share out each weight row, and the tokens are in workgroup memory"
    return Plan(schedule, True, reason, preferences.max_tokens)


def plan_router(problem: Problem[Any], target: VulkanTarget) -> Plan:
    """Its weight is small, so reading it again for each token tile costs little."""
    return plan(problem, target)._replace(max_tokens=None)
