"""One core of a matrix engine that sums in banks and stages operands in an on-chip buffer.

On Trainium those are PSUM and SBUF.
"""

from __future__ import annotations

from typing import ClassVar, Literal

from opgraft.targets.schema.common import Count, Descriptor, Limits, Section, Units


class BankedLimits(Limits, frozen=True):
    partitions: Units
    """The tokens in a subtile, and the input channels that one instruction sums over."""
    banks: Units
    bank_values: Units
    """The fp32 sums that a bank holds for each partition."""
    buffer_bytes_per_partition: Count


class TokenTile(Section, frozen=True):
    """A tile that was measured to be better for exactly these sizes."""

    tokens: Count
    hidden: Count
    tile: Count


class BankedPreferences(Section, frozen=True):
    max_tile_tokens: Count
    group_banks: bool
    """Whether banks are drained and used again. Otherwise the whole width must fit them at once."""
    weight_buffers: Units
    """With two, the next weights load while these multiply."""
    token_tiles: tuple[TokenTile, ...] = ()


class BankedTarget(Descriptor, frozen=True, tag="mlir"):
    kernels: ClassVar[Literal["mlir"]] = "mlir"
    limits: BankedLimits
    preferences: BankedPreferences
