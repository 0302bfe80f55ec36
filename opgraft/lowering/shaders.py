"""What the planners for Vulkan and WebGPU share."""

from __future__ import annotations

from opgraft.lowering.rounding import power_of_two_at_most
from opgraft.targets.schema.vulkan import VulkanLimits


def threads_within(wanted: int, limits: VulkanLimits) -> int:
    """A power of two that fits along x."""
    return power_of_two_at_most(min(wanted, limits.threads_per_workgroup, limits.workgroup_size[0]))


def dispatch_limits(limits: VulkanLimits, axis: int = 0) -> dict[str, int]:
    """More workgroups along `axis` go on z, and more bytes into further dispatches."""
    return {"max_workgroups": limits.safe_counts[axis], "buffer_bytes": limits.safe_buffer_bytes}
