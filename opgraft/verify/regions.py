"""Finds the part of the original graph that a grafted node stands for, from the two graphs alone.

It asks the matcher nothing, so it does not share a matcher's mistakes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

Reads = Mapping[str, Sequence[str]]
"""For each value that a graph computes, in order, the values that it is computed from."""

_NEARBY = 12
"""As many steps as the quantisation of an activation takes."""


class Region(NamedTuple):
    inputs: list[str]
    """From the rewritten graph. Any other value that a side reads is a constant of its own."""
    original: set[str]
    rewritten: set[str]
    """The values that each graph computes on its way from the inputs to the results."""


def region_of(
    results: Sequence[str],
    original: Reads,
    rewritten: Reads,
    order: Mapping[str, int],
    available: Callable[[str], bool],
    is_size: Callable[[str], bool],
) -> Region:
    """Goes back from `results` in both graphs, until they read the same values.

    A name means the same in both. `order` numbers those of the original.
    `available` says whether the rewritten graph can supply a value,
    and `is_size` whether it is an integer, for which the latest available values will do.
    """
    passed, unshared = set[str](), set[str]()
    while True:
        region, more = _back_from(results, (original, rewritten), order, available, is_size, passed)
        unshared |= more
        # One side has reached an input's source by another way, as when two equal casts were
        # merged. Only if both start from that source do they round alike.
        early = {name for name in region.inputs if unshared & _sources(name, original)}
        if not (early := {name for name in early - passed if not is_size(name)}):
            return region
        passed |= early


def _sources(name: str, graph: Reads) -> set[str]:
    found, level = set[str](), {name}
    for _ in range(_NEARBY):
        level = {read for value in level for read in graph.get(value, ())}
        found |= level
    return found


def _back_from(
    results: Sequence[str],
    graphs: tuple[Reads, Reads],
    order: Mapping[str, int],
    available: Callable[[str], bool],
    is_size: Callable[[str], bool],
    passed: Collection[str],
) -> tuple[Region, set[str]]:
    """It does not stop at `passed`. Also gives the available values that one side alone reads."""
    inputs, unshared = dict[str, None](), set[str]()
    computed: tuple[set[str], set[str]] = (set(), set())
    wanted: tuple[set[str], set[str]] = (set(), set())

    def compute(side: int, name: str) -> None:
        computed[side].add(name)
        wanted[side].update(read for read in graphs[side][name] if read not in computed[side])

    def position(name: str) -> tuple[int, str]:
        return order.get(name, len(order) if name in graphs[1] else -1), name

    for side in (0, 1):
        for name in results:
            compute(side, name)
        wanted[side].difference_update(results)
    sizes: list[tuple[int, str]] = []
    while pending := wanted[0] | wanted[1]:
        # New values first, and then the latest: by its turn, all that want a value have said so.
        name = max(pending, key=position)
        sides = [side for side in (0, 1) if name in wanted[side]]
        is_shared = len(sides) == 2 and available(name) and name not in passed
        if len(sides) == 1 and available(name) and not is_size(name) and name not in inputs:
            unshared.add(name)
        for side in sides:
            wanted[side].remove(name)
            if is_size(name) or name in inputs:
                sizes.append((side, name))
            elif name in graphs[side] and not is_shared:
                compute(side, name)
            elif available(name):
                inputs[name] = None

    while sizes:
        side, name = sizes.pop()
        if name in computed[side]:
            continue
        if available(name):
            inputs[name] = None
        elif name in graphs[side]:
            computed[side].add(name)
            sizes += ((side, read) for read in graphs[side][name])
    return Region(list(inputs), *computed), unshared


def reaches(values: Iterable[str], graph: Reads, ends: Collection[str]) -> set[str]:
    """`values` and all that they are computed from, short of `ends`."""
    found, pending = set(), list(values)
    while pending:
        if (name := pending.pop()) not in found and name not in ends:
            found.add(name)
            pending += graph.get(name, ())
    return found
