"""Shares out a target's accumulators and threads."""

from __future__ import annotations

from typing import Any

from opgraft.common.rounding import power_of_two_at_most
from opgraft.targets.schema import GpuLimits
from opgraft.targets.schema.vulkan import VulkanLimits

_MOST_WARPS = 16
"""More would leave each thread too few registers."""


def group_width(budget: int, subtiles: int) -> int:
    """How many channel tiles fit beside each other in a `budget` of registers or matrix tiles.

    Each pair of a token subtile and a channel tile holds one accumulator for a whole contraction.
    A group is finished before the next starts, so each weight is read once.
    """
    return max(1, budget // subtiles)


def group_sizes(tiles: int, width: int) -> list[int]:
    """Consecutive groups of `width` channel tiles. The last may be shorter."""
    return [width] * (tiles // width) + ([tiles % width] if tiles % width else [])


def threads_within(wanted: int, limits: VulkanLimits) -> int:
    """A power of two that fits along x."""
    return power_of_two_at_most(min(wanted, limits.threads_per_workgroup, limits.workgroup_size[0]))


def dispatch_limits(limits: VulkanLimits, axis: int = 0) -> dict[str, Any]:
    """The parameters that every shader has. `axis` is that along which its workgroups run."""
    return {"max_workgroups": limits.safe_counts[axis], "buffer_bytes": limits.safe_buffer_bytes}


def warps_within(wanted: float, limits: GpuLimits) -> int:
    return power_of_two_at_most(
        min(wanted, limits.threads_per_workgroup / limits.lanes, _MOST_WARPS)
    )
