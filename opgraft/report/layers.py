"""Layers, as the numbers in module paths tell them apart."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence

import msgspec

from opgraft.report.sites import Site

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def any_layer(location: str) -> str:
    """`layers.*.mlp (modeling.py:184)`."""
    path, space, source = location.partition(" ")
    return _LAYER_NUMBER.sub("*", path) + space + source


def likeness(site: Site) -> str:
    """Equal for sites that differ only in the numbers in their module paths."""
    return repr(msgspec.structs.replace(site, location=any_layer(site.location)))


def stack_of(location: str) -> tuple[str, int] | None:
    """The outermost list of layers that it lies in, and its place there: `("layers", 3)`."""
    if not (number := _LAYER_NUMBER.search(location.partition(" ")[0])):
        return None
    return location[: number.start()], int(number.group())


def ranges(numbers: Iterable[int]) -> str:
    """`0-2, 5`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def folded(locations: Sequence[str]) -> str:
    """Locations that differ only in their numbers, as one: `layers.[0-29].mlp`."""
    path, space, source = locations[0].partition(" ")
    columns = zip(*(_LAYER_NUMBER.findall(x.partition(" ")[0]) for x in locations), strict=False)
    texts = (f"[{ranges(map(int, c))}]" if len(set(c)) > 1 else c[0] for c in columns)
    return _LAYER_NUMBER.sub(lambda number: next(texts, number.group()), path) + space + source
