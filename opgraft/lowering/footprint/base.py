"""What a launch takes of a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

Extent = tuple[int, int, int]


class Use(msgspec.Struct, frozen=True):
    resource: str
    used: int
    limit: int | None
    """None if the descriptor does not give it."""


class Footprint(NamedTuple):
    workgroup: Extent
    grid: Extent
    uses: list[Use]


def on_axes(what: str, used: Extent, limits: Sequence[int] | None) -> list[Use]:
    """For x, and for another axis if it is in use."""
    return [
        Use(f"{what} on {'xyz'[axis]}", size, limits[axis] if limits else None)
        for axis, size in enumerate(used)
        if size > 1 or not axis
    ]
