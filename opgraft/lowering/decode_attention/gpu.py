"""Steps and slices for the Triton kernel."""

from __future__ import annotations

from opgraft.ir.schedule import Variant
from opgraft.lowering.decode_attention.cache import Cache
from opgraft.lowering.problem import MATRIX_TILE, warps_within
from opgraft.lowering.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.targets.schema import GpuTarget

_SHALLOWEST, _DEEPEST = 32, 128
_MOST_SLICES = 32
_UNSPLIT = 64
"""A cache this short takes no longer than a second launch, which adds up the slices."""


def variant(cache: Cache, target: GpuTarget, tokens: int) -> Variant:
    limits, preferences = target.limits, target.preferences
    tiles = cache.query_tiles(tokens, MATRIX_TILE)
    slices = min(2 * limits.compute_units // tiles, ceil_div(cache.length, _SHALLOWEST))
    slices = min(max(slices, 1), _MOST_SLICES) if cache.length > _UNSPLIT else 1
    # Half of the shared memory is left to the queries and the weights.
    room = min(2 * preferences.stage_bytes, limits.shared_bytes / 2) / row_bytes(cache)
    whole_slice = power_of_two_at_least(ceil_div(cache.length, slices))
    depth = max(power_of_two_at_most(min(room, whole_slice, _DEEPEST)), MATRIX_TILE)
    params = {
        "depth": depth,
        "split_k": slices,
        "stages": 1,
        "warps": warps_within(preferences.warps, limits),
        "dependent_launch": int(limits.dependent_launch),
    }
    return Variant("attend", (MATRIX_TILE, cache.value_width), params)


def row_bytes(cache: Cache) -> int:
    """Of one token's key and value, as the kernel pads them."""
    sides = (max(power_of_two_at_least(n), MATRIX_TILE) for n in (cache.width, cache.value_width))
    return sum(sides) * cache.element_bytes
