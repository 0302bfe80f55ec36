"""Tiles for the C++ kernel."""

from __future__ import annotations

from opgraft.ir.schedule import Variant
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.rounding import power_of_two_at_most
from opgraft.targets.schema import CpuTarget

_CHANNEL_VECTORS = 2
_MOST_ROWS = 12


def variant(inputs: int, outputs: int, target: CpuTarget) -> Variant:
    limits = target.limits
    # Beside the sums, the registers hold one row of weights and one activation.
    spare = limits.vector_registers - _CHANNEL_VECTORS - 1
    rows = min(group_width(spare, _CHANNEL_VECTORS), _MOST_ROWS)
    # A panel of weights is loaded once for all the pixels of a tile.
    blocks = power_of_two_at_most(min(2 * limits.l1_bytes / (4 * inputs * rows), 8))
    params = {
        "lanes": limits.lanes,
        "register_tokens": rows,
        "register_vectors": _CHANNEL_VECTORS,
        "tiles_per_task": 1,
    }
    return Variant("conv_pixels", (rows * max(blocks, 2), outputs), params)
