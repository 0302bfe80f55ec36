"""The ways in which one kernel can be tiled for one problem."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from opgraft.ir.schedule import Variant

Knobs = Mapping[str, int]


class Knob(NamedTuple):
    start: int
    """What the rule takes."""
    tried: Sequence[int]
    """By the tuner, in rising order."""
    valid: Container[int]
    """All that the kernel is right for. A stored entry may hold any of these."""


class Space(NamedTuple):
    kernel: str
    knobs: Mapping[str, Knob]
    build: Callable[[Knobs], Variant]
    """It makes any valid values fit each other. Whether they fit the device is asked afterwards."""
    worth_trying: Callable[[Variant], bool] = lambda variant: True

    @property
    def start(self) -> dict[str, int]:
        return {name: knob.start for name, knob in self.knobs.items()}


def one_of(start: int, values: Sequence[int]) -> Knob:
    tried = sorted({start, *values})
    return Knob(start, tried, tried)


def powers(start: int, least: int, most: int) -> Knob:
    return one_of(start, [1 << n for n in range(least.bit_length() - 1, most.bit_length())])


def any_size(start: int, tried: Sequence[int], most: int) -> Knob:
    return Knob(start, sorted({start, *tried}), range(1, max(most, start) + 1))


def with_knobs(variant: Variant, knobs: Knobs) -> Variant:
    """A knob is a side of the tile, or a parameter of that name."""
    params = dict(knobs)
    tile = params.pop("tile_tokens", variant.tile[0]), params.pop("tile_channels", variant.tile[1])
    return replace(variant, tile=tile, params=variant.params | params, max_tokens=None)
