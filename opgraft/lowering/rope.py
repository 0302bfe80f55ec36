"""Plans `fused.rope`. A tile is some whole rows of one tensor."""

from __future__ import annotations

import math

from opgraft.common.rounding import power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import VECTOR_BYTES
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.declarations.rows import CpuRope, TritonRope, WgslRope
from opgraft.ir.fused.rope import RopeAttrs, tensor_names
from opgraft.ir.schedule import QUAD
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
from opgraft.targets.schema import CpuTarget, GpuTarget, VulkanTarget

_WIDEST_ROW = 8192


def plan(problem: Problem[RopeAttrs], target: CpuTarget | GpuTarget) -> Plan:
    tensors = [problem.operands[name] for name, _ in tensor_names(problem.attrs)]
    width, element_bytes = max(x.shape[-1] or 0 for x in tensors), tensors[0].element_bytes
    if width > _WIDEST_ROW:
        raise CannotRun(f"its rows have {width} channels, and the kernels take {_WIDEST_ROW}")
    if isinstance(target, CpuTarget):
        schedule = only(_on_cpu(width, element_bytes, target))
        if problem.node_by_node:
            return against_nodes(schedule, target.preferences.onnx.rope)
    else:
        schedule = only(_on_gpu(problem, width, element_bytes, target))

    if any(None in x.shape for x in tensors):
        return Plan(schedule, False, "the token count is not known in advance")
    gains = target.preferences.rope
    megabytes = sum(math.prod(filter(None, x.shape)) * x.element_bytes for x in tensors) / 1e6
    what = f"{megabytes:.3g} MB of activations"
    if problem.operands["cos"].is_complex:
        saved_us = gains.complex_saved_us + megabytes * gains.complex_saved_us_per_mb
        return cost_benefit(
            schedule, saved_us, f"a complex product of {what}", problem.call_overhead_us
        )
    return left_to_merge(schedule, problem)._replace(can_be_timed=problem.stands_alone)


def plan_shader(problem: Problem[RopeAttrs], target: VulkanTarget) -> Plan:
    threads = threads_within(target.preferences.rows.threads, target.limits)
    schedule = only(WgslRope((1, QUAD), workgroup_x=threads, **dispatch_limits(target.limits)))
    return Plan(schedule, True, f"a thread for each {QUAD} channels")


def _on_cpu(width: int, element_bytes: int, target: CpuTarget) -> CpuRope:
    rows_per_task = power_of_two_at_most(target.preferences.task_bytes / (width * element_bytes))
    return CpuRope((1, width), lanes=target.limits.lanes, tiles_per_task=rows_per_task)


def _on_gpu(
    problem: Problem[RopeAttrs], width: int, element_bytes: int, target: GpuTarget
) -> TritonRope:
    limits, preferences = target.limits, target.preferences
    # A complex cos/sin cache is read in single elements, which small workgroups wait for less.
    is_complex = problem.operands["cos"].is_complex
    warps = warps_within(preferences.narrow_warps if is_complex else preferences.warps, limits)
    # One full load of each member for each thread.
    pairs = warps * limits.lanes * VECTOR_BYTES // element_bytes
    rows = power_of_two_at_most(2 * pairs / power_of_two_at_least(width))
    if problem.static_tokens and problem.tokens:
        # Few rows are spread over more compute units.
        fewer = rows // min(power_of_two_at_most(problem.tokens / limits.compute_units), rows)
        rows, warps = rows // fewer, max(warps // fewer, 1)
    return TritonRope((rows, width), warps=warps, dependent_launch=limits.dependent_launch)
