"""Tiles twice as tall, with twice the warps, which load a third less for each product.

They pay only while two share a unit, so their registers are capped. Only NVIDIA's compiler takes
a cap, and only an fp16 epilogue fits under it: bf16 is widened for each step.
"""

from __future__ import annotations

from msgspec.structs import replace

from opgraft.ir.schedule import Variant
from opgraft.lowering.descriptor import GpuTarget
from opgraft.lowering.problem import ceil_div, warps_within

_SIDE, _WARPS, _STAGES = 128, 8, 3
_REGISTERS = 128
"""Two such workgroups then fill the 65,536 of a unit."""
_FP16_BYTES = 2


def if_faster(half: Variant, pixels: int, inputs: int, outputs: int, target: GpuTarget) -> Variant:
    """The square tile replaces `half` unless its last wave leaves more of the device idle."""
    limits, depth = target.limits, half.params["depth"]

    def resident(rows: int) -> int:
        return limits.shared_bytes // (_STAGES * (rows + _SIDE) * depth * _FP16_BYTES)

    def rows_in_whole_waves(rows: int) -> int:
        tiles = ceil_div(pixels, rows) * ceil_div(outputs, _SIDE)
        return ceil_div(tiles, resident(rows) * limits.compute_units) * resident(rows) * rows

    is_half = half.tile == (_SIDE // 2, _SIDE) and inputs > _STAGES * depth
    fits = resident(_SIDE) >= 2 and warps_within(_WARPS, limits) == _WARPS
    if not (is_half and fits and (limits.architecture or "").startswith("sm_")):
        return half
    if rows_in_whole_waves(_SIDE) > rows_in_whole_waves(_SIDE // 2):
        return half
    params = half.params | {"stages": _STAGES, "warps": _WARPS, "most_registers": _REGISTERS}
    return replace(half, tile=(_SIDE, _SIDE), params=params)
