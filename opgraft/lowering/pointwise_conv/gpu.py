"""Tiles for the Triton kernel."""

from __future__ import annotations

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import MATRIX_TILE
from opgraft.declarations.pointwise_conv import TritonConv
from opgraft.declarations.problem import Problem
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.lowering.linear.gpu import pipeline
from opgraft.lowering.plan import group_width, warps_within
from opgraft.targets.schema import GpuTarget

_TALLEST = 128
_SHORT_STEP = 64
"""A product is short if all its steps of this length fit a pipeline at once."""
_MOST_PADDING = 0.25
_FULL = 0.75
"""Of the compute units. Smaller tiles would cost more than the idle ones do."""
_SHARED_STAGES = 3
"""So that as many workgroups fit on a unit."""
_SIDE, _WARPS, _STAGES = 128, 8, 3
_REGISTERS = 128
"""Two such workgroups then fill the 65,536 of a unit."""
_FP16_BYTES = 2
_LIGHT_STEPS = {"sub", "over_root", "mul", "add", "relu"}
_MOST_VECTORS = 4
"""Those of a BatchNorm."""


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


def square_fits_registers(problem: Problem[PointwiseConvAttrs], target: GpuTarget) -> bool:
    """All in fp16 and channels-last, in whole tiles, with at most BatchNorm, residual and ReLU."""
    attrs, limits = problem.attrs, target.limits
    others = [operand for name, operand in problem.operands.items() if name != "weight"]
    images = [operand for operand in others if len(operand.shape) > 1]
    outputs, inputs = (size or 1 for size in problem.operands["weight"].shape[:2])
    types = {attrs.dtype, *(operand.dtype for operand in problem.operands.values())}
    return (
        limits.architecture == "sm_90"
        and (limits.registers_per_thread or _REGISTERS) >= _REGISTERS
        and types | {step.dtype for step in attrs.epilogue[-1:]} == {"fp16"}
        and all(step.kind in _LIGHT_STEPS for step in attrs.epilogue)
        and len(images) <= 2
        and len(others) - len(images) <= _MOST_VECTORS
        and all(image.contiguous_axis == 1 for image in images)
        and outputs % _SIDE == inputs % (_SIDE // 2) == 0
    )


def square_if_faster(
    half: TritonConv, pixels: int, inputs: int, outputs: int, target: GpuTarget
) -> TritonConv:
    """Twice as tall with twice the warps, a tile loads a third less for each product.

    It replaces `half` unless its last wave leaves more of the device idle. It gains only while two
    share a unit, so its registers are capped, and a kernel that needed more would spill.
    """
    limits, block_k = target.limits, half.block_k

    def resident(rows: int) -> int:
        return limits.shared_bytes // (_STAGES * (rows + _SIDE) * block_k * _FP16_BYTES)

    def rows_in_whole_waves(rows: int) -> int:
        tiles = ceil_div(pixels, rows) * ceil_div(outputs, _SIDE)
        return ceil_div(tiles, resident(rows) * limits.compute_units) * resident(rows) * rows

    is_half = half.tile == (_SIDE // 2, _SIDE) and inputs > _STAGES * block_k
    fits = resident(_SIDE) >= 2 and warps_within(_WARPS, limits) == _WARPS
    if not (is_half and fits):
        return half
    if rows_in_whole_waves(_SIDE) > rows_in_whole_waves(_SIDE // 2):
        return half
    return replace(half, tile=(_SIDE, _SIDE), stages=_STAGES, warps=_WARPS, maxnreg=_REGISTERS)
