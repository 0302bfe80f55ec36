"""The fields of a hardware descriptor. Limits are facts about a chip; preferences are tuning.

`kernels` names the family, and each family has its own fields. An optional one that is left out is
unknown, or a rule that the device does not use.
"""

from opgraft.lowering.descriptor.banked import BankedTarget
from opgraft.lowering.descriptor.cpu import CpuLimits, CpuTarget
from opgraft.lowering.descriptor.gpu import GpuLimits, GpuTarget
from opgraft.lowering.descriptor.vulkan import VulkanTarget

Target = CpuTarget | GpuTarget | VulkanTarget | BankedTarget

__all__ = [
    "BankedTarget",
    "CpuLimits",
    "CpuTarget",
    "GpuLimits",
    "GpuTarget",
    "Target",
    "VulkanTarget",
]
