"""Plans `fused.pointwise_conv` as a matrix product whose rows are pixels."""

from __future__ import annotations

from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.schedule import Schedule, Storage, Variant
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.descriptor import CpuTarget, GpuTarget
from opgraft.lowering.linear.gpu import pipeline
from opgraft.lowering.problem import (
    MATRIX_TILE,
    CannotRun,
    Plan,
    Problem,
    ceil_div,
    power_of_two_at_least,
    power_of_two_at_most,
    warps_within,
    weigh,
)

_CHANNEL_VECTORS = 2
_TALLEST = 128
_UNKNOWN_PIXELS = 4096


def plan(problem: Problem[PointwiseConvAttrs], target: CpuTarget | GpuTarget) -> Plan:
    x, weight = problem.operands["x"], problem.operands["weight"]
    outputs, inputs = weight.shape[:2]
    if outputs is None or inputs is None:
        raise CannotRun("the weight's shape is not known in advance")
    if not outputs or not inputs:
        raise CannotRun("the weight is empty")
    pixels, same_16_bits = problem.tokens or _UNKNOWN_PIXELS, x.dtype == weight.dtype != "fp32"
    if isinstance(target, CpuTarget):
        variant = _on_cpu(inputs, outputs, target)
    else:
        variant = _on_gpu(pixels, inputs, outputs, 2 if same_16_bits else 4, target)
    schedule = Schedule(target.kernels, (variant,))

    if problem.node_by_node and isinstance(target, CpuTarget):
        storage = (Storage("weight", weight.constant.dtype),) if weight.constant else ()
        schedule = Schedule("cpu", (variant,), storage)
        pays = target.preferences.onnx.pointwise_conv
        against = "the host is faster: it keeps convolutions in one layout"
        reason = "the target's descriptor says that it pays" if pays else against
        return Plan(schedule, pays, reason, can_be_timed=False)
    gains = target.preferences.pointwise_conv
    if problem.tokens is None:
        return Plan(schedule, False, "the pixel count is not known in advance")
    if x.contiguous_axis != 1:
        return Plan(schedule, False, "the host is faster unless the input is channels-last")
    if inputs > gains.max_in_channels:
        return Plan(
            schedule, False, f"the host is faster past {gains.max_in_channels} input channels"
        )
    if not problem.attrs.epilogue:
        return Plan(schedule, False, "no step follows it, so there is no pass over memory to save")
    megabytes = pixels * outputs * x.element_bytes / 1e6
    saved_us = megabytes * gains.saved_us_per_mb[x.dtype if same_16_bits else "fp32"]
    return weigh(schedule, saved_us, f"{megabytes:.3g} MB of results", problem.call_overhead_us)


def _on_cpu(inputs: int, outputs: int, target: CpuTarget) -> Variant:
    limits = target.limits
    # Beside the sums, the registers hold one row of weights and one activation.
    rows = min(group_width(limits.vector_registers - _CHANNEL_VECTORS - 1, _CHANNEL_VECTORS), 12)
    # A panel of weights is loaded once for all the pixels of a tile.
    blocks = power_of_two_at_most(min(2 * limits.l1_bytes / (4 * inputs * rows), 8))
    params = {
        "lanes": limits.lanes,
        "register_tokens": rows,
        "register_vectors": _CHANNEL_VECTORS,
        "tiles_per_task": 1,
    }
    return Variant("conv_pixels", (rows * max(blocks, 2), outputs), params)


def _on_gpu(
    pixels: int, inputs: int, outputs: int, element_bytes: int, target: GpuTarget
) -> Variant:
    limits, preferences = target.limits, target.preferences
    warps = warps_within(preferences.warps, limits)
    # Half the usual sums, since the epilogue's operands need registers too.
    budget = warps * limits.lanes * preferences.matrix_values_per_thread // 2
    rows = max(min(power_of_two_at_least(pixels), _TALLEST), MATRIX_TILE)
    widest = power_of_two_at_most(min(group_width(budget, rows), _TALLEST))
    channels = max(min(power_of_two_at_least(outputs), widest), MATRIX_TILE)
    # Shorter tiles fill a device that is half idle, and overlap a short product with its epilogue.
    tiles = ceil_div(pixels, rows) * ceil_div(outputs, channels)
    if rows == _TALLEST and (tiles < limits.compute_units or _TALLEST // 2 <= inputs <= _TALLEST):
        rows //= 2
    depth, stages = pipeline((rows + channels) * element_bytes, inputs, target)
    params = {
        "depth": depth,
        "stages": stages,
        "warps": warps,
        "dependent_launch": int(limits.dependent_launch),
    }
    return Variant("conv_pixels", (rows, channels), params)
