"""Tiles for one or two tokens on a GPU with dependent launch.

A workgroup loads its first step of the weights while the kernel before it drains, so small
workgroups with deep steps keep the memory busy across the boundary.
"""

from __future__ import annotations

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import VECTOR_BYTES
from opgraft.declarations.linear.triton import Gemv
from opgraft.lowering.limits import warps_within
from opgraft.lowering.linear.weight import Stacked
from opgraft.targets.schema import GpuTarget

_MOST_STEPS = 7
"""For one token. A longer loop runs faster whole, with its first step only prefetched."""


def suits(weight: Stacked, target: GpuTarget, tokens: int) -> bool:
    """Few or short rows need other shapes of workgroup to fill the device."""
    preferences = target.preferences
    enough_rows = weight.out_features >= _rows_at_once(target) / preferences.warps
    long_enough = 4 * weight.row_bytes >= preferences.workgroup_bytes
    few_tokens = tokens <= (1 if weight.normed else 2)
    fits = few_tokens and weight.k_contiguous and enough_rows and long_enough
    return preferences.early_loads and fits


def gemv(weight: Stacked, target: GpuTarget, tokens: int) -> Gemv:
    preferences, longest = target.preferences, power_of_two_at_least(weight.in_features)
    rows = max(tokens, weight.rows_per_channel, 1 + weight.normed)
    stretch = preferences.workgroup_bytes / weight.bytes_of(2 * tokens)
    step = max(power_of_two_at_most(stretch), 2 * VECTOR_BYTES)
    if weight.normed:
        # Over many waves, the work of the norm counts for more than the time to the first result.
        is_narrow = weight.out_features > 4 * _rows_at_once(target)
        block_k = min(step if is_narrow or weight.in_features % step else step // 2, longest)
    else:
        # With fewer warps each, all of its workgroups start before the last kernel ends.
        all_start = weight.out_features <= _rows_at_once(target)
        if not all_start and weight.row_bytes < preferences.workgroup_bytes:
            rows = 2
        block_k = min(step, max(longest // 2, step // 2))
        is_narrow = tokens == 1 and all_start and weight.in_features <= 2 * block_k
    wanted = preferences.narrow_warps if is_narrow else preferences.warps
    warps = warps_within(wanted, target.limits)
    return Gemv(
        (tokens, rows // weight.rows_per_channel),
        block_k=block_k,
        fold=min(weight.count_in(VECTOR_BYTES), block_k) if weight.normed else 1,
        warps=warps,
        early_load=ceil_div(weight.in_features, block_k) <= _MOST_STEPS // tokens,
        dependent_launch=target.limits.dependent_launch,
        chunk=weight.norm_chunk(target, tokens, warps),
    )


def _rows_at_once(target: GpuTarget) -> int:
    """With a warp for each."""
    return target.limits.compute_units * target.preferences.warps_per_unit
