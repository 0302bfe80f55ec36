"""Plans `fused.rms_norm`. A tile is one or more whole rows."""

from __future__ import annotations

from opgraft.ir.fused.rms_norm import RmsNormAttrs
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering.descriptor import CpuTarget, GpuTarget, Target
from opgraft.lowering.problem import (
    CannotRun,
    Plan,
    Problem,
    power_of_two_at_least,
    power_of_two_at_most,
    weigh,
)

_VECTOR_BYTES = 16
"""The widest load of one GPU thread."""


def plan(problem: Problem[RmsNormAttrs], target: Target) -> Plan:
    x = problem.operands["x"]
    width = x.shape[-1]
    if not width:
        raise CannotRun("its rows are empty" if width == 0 else "the row width depends on data")
    if isinstance(target, CpuTarget):
        schedule = Schedule("cpu", (_on_cpu(width, x.element_bytes, target),))
    else:
        schedule = Schedule("triton", (_on_gpu(width, x.element_bytes, target),))

    if not problem.stands_alone:
        return Plan(schedule, False, "the host can merge it with its neighbours into one kernel")
    if x.contiguous_axis != len(x.shape) - 1:
        return Plan(schedule, False, "its rows are not contiguous in memory")
    if problem.tokens is None:
        return Plan(schedule, False, "the token count depends on data")
    megabytes = problem.tokens * width * x.element_bytes / 1e6
    saved_us = megabytes * target.preferences.rms_norm.saved_us_per_mb
    return weigh(schedule, saved_us, f"{megabytes:.3g} MB of activations", problem.call_overhead_us)


def _on_cpu(width: int, element_bytes: int, target: CpuTarget) -> Variant:
    limits, row_bytes = target.limits, width * element_bytes
    params = {
        "lanes": limits.lanes,
        "accumulators": min(limits.vector_registers // 4, 4),
        "tiles_per_task": power_of_two_at_most(target.preferences.task_bytes / row_bytes),
    }
    return Variant("norm_rows", (1, width), params)


def _on_gpu(width: int, element_bytes: int, target: GpuTarget) -> Variant:
    limits, preferences = target.limits, target.preferences
    most_warps = power_of_two_at_most(min(limits.threads_per_workgroup / limits.lanes, 16))
    registers = power_of_two_at_most(preferences.values_per_thread * most_warps * limits.lanes)
    chunk = min(power_of_two_at_least(width), registers)
    # One full load for each thread: more warps for a wide row, more rows for a narrow one.
    per_warp = limits.lanes * _VECTOR_BYTES // element_bytes
    warps = min(power_of_two_at_most(max(chunk / per_warp, preferences.warps)), most_warps)
    rows = power_of_two_at_most(warps * per_warp / chunk)
    params = {"chunk": chunk, "warps": warps, "dependent_launch": int(limits.dependent_launch)}
    return Variant("norm_rows", (rows, width), params)
