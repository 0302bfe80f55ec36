"""The fields of a hardware descriptor. Limits are facts about a chip; preferences are tuning.

`kernels` names the family, and each family has its own fields. An optional one that is left out is
unknown, or a rule that the device does not use.
"""

from opgraft.targets.schema.banked import BankedTarget
from opgraft.targets.schema.cpu import CpuLimits, CpuTarget
from opgraft.targets.schema.gpu import GpuLimits, GpuTarget
from opgraft.targets.schema.vulkan import VulkanTarget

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
