"""Tiles twice as tall, with twice the warps, which load a third less for each product.

They pay only while two share a unit, so their registers are capped, and a kernel that needs more
would spill. So they are kept to the architecture and the epilogues that are known to fit.
"""

from __future__ import annotations

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div
from opgraft.declarations.pointwise_conv import TritonConv
from opgraft.declarations.problem import Problem
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.lowering.limits import warps_within
from opgraft.targets.schema import GpuTarget

_SIDE, _WARPS, _STAGES = 128, 8, 3
_REGISTERS = 128
"""Two such workgroups then fill the 65,536 of a unit."""
_FP16_BYTES = 2
_LIGHT_STEPS = {"sub", "over_root", "mul", "add", "relu"}
_MOST_VECTORS = 4
"""Those of a BatchNorm."""


def fits_registers(problem: Problem[PointwiseConvAttrs], target: GpuTarget) -> bool:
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


def if_faster(
    half: TritonConv, pixels: int, inputs: int, outputs: int, target: GpuTarget
) -> TritonConv:
    """The square tile replaces `half` unless its last wave leaves more of the device idle."""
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
