"""Plans `fused.pointwise_conv` as a matrix product whose rows are pixels."""

from __future__ import annotations

from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.schedule import Schedule, Storage, Variant
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.descriptor import CpuTarget, GpuTarget
from opgraft.lowering.linear.gpu import pipeline
from opgraft.lowering.pointwise_conv import square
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
_SHORT_STEP = 64
"""A product is short if all its steps of this depth fit a pipeline at once."""
_MOST_PADDING = 0.25
_FULL = 0.75
"""Of the compute units. Smaller tiles would cost more than the idle ones do."""
_SHARED_STAGES = 3
"""So that as many workgroups fit on a unit."""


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
        variant = _on_gpu(
            problem.static_tokens, pixels, inputs, outputs, 2 if same_16_bits else 4, target
        )
        if problem.static_tokens and square.fits_registers(problem, target):
            variant = square.if_faster(variant, pixels, inputs, outputs, target)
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
            schedule, False, f"the host can be faster past {gains.max_in_channels} input channels"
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
    static: bool, pixels: int, inputs: int, outputs: int, element_bytes: int, target: GpuTarget
) -> Variant:
    limits, preferences = target.limits, target.preferences
    warps = warps_within(preferences.warps, limits)
    is_short = inputs <= _SHORT_STEP * preferences.stages
    # The epilogue's operands need registers too.
    budget = warps * limits.lanes * preferences.matrix_values_per_thread // 2
    widest = min(power_of_two_at_most(group_width(budget, _TALLEST // 2)), _TALLEST)
    channels = max(min(power_of_two_at_least(outputs), widest), MATRIX_TILE)
    while channels > 2 * MATRIX_TILE and -outputs % channels > _MOST_PADDING * outputs:
        channels //= 2
    # Several small workgroups on a unit overlap one's epilogue with another's product.
    tallest = power_of_two_at_most(min(max(budget / 2 / channels, budget / widest), _TALLEST))
    rows = max(min(power_of_two_at_least(pixels), tallest), MATRIX_TILE)
    # Smaller tiles fill an idle device. A dynamic size may grow, so it keeps larger ones.
    least = max(2 * MATRIX_TILE**2, 0 if static else budget // 2)
    while rows * channels > least:
        if ceil_div(pixels, rows) * ceil_div(outputs, channels) >= _FULL * limits.compute_units:
            break
        rows, channels = (rows, channels // 2) if channels > rows else (rows // 2, channels)

    length = min(power_of_two_at_least(inputs), _SHORT_STEP) if is_short else inputs
    step_bytes = (rows + channels) * element_bytes
    depth, stages = pipeline(step_bytes, length, target)
    tiles = ceil_div(pixels, rows) * ceil_div(outputs, channels)
    # A workgroup that has its unit to itself can fill the shared memory.
    alone = static and tiles <= limits.compute_units and depth <= _SHORT_STEP and not is_short
    if alone and 2 * depth * step_bytes * _SHARED_STAGES <= limits.shared_bytes:
        depth *= 2
    if tiles > 2 * limits.compute_units or depth > _SHORT_STEP:
        stages = min(stages, _SHARED_STAGES)
    params = {
        "depth": depth,
        "stages": min(stages, ceil_div(inputs, depth)),
        "warps": warps,
        "dependent_launch": int(limits.dependent_launch),
    }
    return Variant("conv_pixels", (rows, channels), params)
