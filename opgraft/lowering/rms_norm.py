"""Plans a norm in a launch of its own. A tile is one or more whole rows."""

from __future__ import annotations

import math

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import VECTOR_BYTES
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.declarations.rows import CpuNorm, TritonNorm, WgslNorm
from opgraft.ir.fused.norm import NormAttrs
from opgraft.ir.schedule import QUAD, QUAD_BYTES
from opgraft.lowering.plan import (
    Plan,
    against_nodes,
    cost_benefit,
    dispatch_limits,
    left_to_merge,
    only,
    threads_within,
    warps_within,
)
from opgraft.targets.schema import CpuLimits, CpuTarget, GpuTarget, VulkanTarget


def plan(problem: Problem[NormAttrs], target: CpuTarget | GpuTarget) -> Plan:
    x, width = problem.operands["x"], _width(problem)
    if isinstance(target, CpuTarget):
        schedule = only(_on_cpu(width, x.element_bytes, target))
        if problem.node_by_node:
            gains = target.preferences.onnx
            return against_nodes(
                schedule, gains.layer_norm if problem.attrs.centred else gains.rms_norm
            )
    else:
        schedule = only(_on_gpu(width, x.element_bytes, target))

    if not problem.stands_alone:
        return left_to_merge(schedule, problem)
    if x.contiguous_axis != len(x.shape) - 1:
        return Plan(schedule, False, "its rows are not contiguous in memory")
    if problem.tokens is None:
        return Plan(schedule, False, "the token count is not known in advance")
    megabytes = problem.tokens * width * x.element_bytes / 1e6
    saved_us = megabytes * target.preferences.rms_norm.saved_us_per_mb
    return cost_benefit(
        schedule, saved_us, f"{megabytes:.3g} MB of activations", problem.call_overhead_us
    )


def plan_shader(problem: Problem[NormAttrs], target: VulkanTarget) -> Plan:
    limits, width = target.limits, _width(problem)
    require_plain(problem.attrs)
    wanted = power_of_two_at_least(ceil_div(width, QUAD)), target.preferences.rows.threads
    threads = threads_within(min(*wanted, limits.shared_bytes // QUAD_BYTES), limits)
    kernel = WgslNorm((1, width), workgroup_x=threads, **dispatch_limits(limits))
    return Plan(only(kernel), True, f"a workgroup of {threads} for each row")


def require_plain(*norms: NormAttrs | None) -> None:
    if any(norm and (norm.centred or norm.epilogue) for norm in norms):
        raise CannotRun("the shaders' norm subtracts no mean, and takes in no steps")


def _width(problem: Problem[NormAttrs]) -> int:
    if not (width := problem.operands["x"].shape[-1]):
        raise CannotRun(
            "its rows are empty" if width == 0 else "the row width is not known in advance"
        )
    return width


def cpu_accumulators(limits: CpuLimits) -> int:
    return min(limits.vector_registers // 4, 4)


def _on_cpu(width: int, element_bytes: int, target: CpuTarget) -> CpuNorm:
    rows = power_of_two_at_most(target.preferences.task_bytes / (width * element_bytes))
    lanes, sums = target.limits.lanes, cpu_accumulators(target.limits)
    return CpuNorm((1, width), lanes=lanes, accumulators=sums, tiles_per_task=rows)


def _on_gpu(width: int, element_bytes: int, target: GpuTarget) -> TritonNorm:
    limits, preferences = target.limits, target.preferences
    # Each channel takes two registers: its value and its square.
    threads = warps_within(math.inf, limits) * limits.lanes
    registers = power_of_two_at_most(threads * preferences.values_per_thread / 2)
    chunk = min(power_of_two_at_least(width), registers)
    # One full load for each thread: more warps for a wide row, more rows for a narrow one.
    per_warp = limits.lanes * VECTOR_BYTES // element_bytes
    warps = warps_within(max(chunk / per_warp, preferences.warps), limits)
    if (blocks := preferences.rms_norm.blocks) and width <= blocks.max_width:
        warps = warps_within(min(chunk / per_warp, blocks.max_threads / limits.lanes), limits)
        chunk = warps * per_warp
    tile = power_of_two_at_most(warps * per_warp / chunk), width
    return TritonNorm(tile, chunk=chunk, warps=warps, dependent_launch=limits.dependent_launch)
