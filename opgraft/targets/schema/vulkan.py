"""A Vulkan or WebGPU device."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

import msgspec

from opgraft.ir.types import KernelDType
from opgraft.targets.schema.common import Axes, Count, Descriptor, Limits, Section, Units

_GUARANTEED_COUNTS = (65535, 65535, 65535)
"""The workgroup counts that both standards promise of every device."""
_GUARANTEED_BUFFER_BYTES = 1 << 27


class VulkanLimits(Limits, frozen=True):
    threads_per_workgroup: Units
    workgroup_size: Axes
    shared_bytes: Count
    workgroup_counts: Axes | None = None
    buffer_bytes: Count | None = None
    """The most that one storage buffer may bind."""

    @property
    def safe_counts(self) -> Axes:
        return self.workgroup_counts or _GUARANTEED_COUNTS

    @property
    def safe_buffer_bytes(self) -> int:
        return self.buffer_bytes or _GUARANTEED_BUFFER_BYTES


class RowAligned(Section, frozen=True):
    """A workgroup that has all channel tiles of a piece of one image row."""

    threads: Units
    dtypes: tuple[KernelDType, ...]
    channel_tiles: tuple[Count, ...]
    """The numbers of them for which it is profitable."""
    least_pixel_tiles: Count


class ConvWorkgroups(Section, frozen=True):
    wide_tile_from: dict[KernelDType, Annotated[int, msgspec.Meta(ge=0)]]
    """How many wide tiles a result must have to get them. A type with no entry never does."""
    threads: Units
    least_x: Units
    """The fewest threads along the pixels."""
    narrow_column: Units | None = None
    """For narrow tiles: a workgroup of this many threads along the pixels, not a square one."""
    row_aligned: RowAligned | None = None


class RowWorkgroups(Section, frozen=True):
    """For every op but the convolution."""

    threads: Units = 64
    lanes: Units = 16
    """How many share out one row of a weight."""
    tile_tokens: Annotated[int, msgspec.Meta(le=8)] = 4
    """The most that a workgroup stages, and so multiplies with each weight that it reads."""
    max_tokens: Count = 16
    """With more, the default policy leaves a linear layer or a gated MLP to the host."""

    def __post_init__(self) -> None:
        self._require_powers_of_two("threads", "lanes", "tile_tokens")


class VulkanPreferences(Section, frozen=True):
    pointwise_conv: ConvWorkgroups
    rows: RowWorkgroups = RowWorkgroups()


class VulkanTarget(Descriptor, frozen=True, tag="wgsl"):
    kernels: ClassVar[Literal["wgsl"]] = "wgsl"
    limits: VulkanLimits
    preferences: VulkanPreferences
