"""Tiles for the Triton kernel."""

from __future__ import annotations

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import MATRIX_TILE
from opgraft.declarations.pointwise_conv import TritonConv
from opgraft.lowering.limits import group_width, warps_within
from opgraft.lowering.linear.gpu import pipeline
from opgraft.targets.schema import GpuTarget

_TALLEST = 128
_SHORT_STEP = 64
"""A product is short if all its steps of this length fit a pipeline at once."""
_MOST_PADDING = 0.25
_FULL = 0.75
"""Of the compute units. Smaller tiles would cost more than the idle ones do."""
_SHARED_STAGES = 3
"""So that as many workgroups fit on a unit."""


def kernel(
    static: bool, pixels: int, inputs: int, outputs: int, element_bytes: int, target: GpuTarget
) -> TritonConv:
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
    block_k, stages = pipeline(step_bytes, length, target)
    tiles = ceil_div(pixels, rows) * ceil_div(outputs, channels)
    # A workgroup that has its unit to itself can fill the shared memory.
    alone = static and tiles <= limits.compute_units and block_k <= _SHORT_STEP and not is_short
    if alone and 2 * block_k * step_bytes * _SHARED_STAGES <= limits.shared_bytes:
        block_k *= 2
    if tiles > 2 * limits.compute_units or block_k > _SHORT_STEP:
        stages = min(stages, _SHARED_STAGES)
    return TritonConv(
        (rows, channels),
        block_k=block_k,
        stages=min(stages, ceil_div(inputs, block_k)),
        warps=warps,
        dependent_launch=limits.dependent_launch,
    )
