"""Finds the part of the original graph that a grafted node stands for, from the two graphs alone.

It asks the matcher nothing, so it does not share a matcher's mistakes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

Reads = Mapping[str, Sequence[str]]
"""For each value that a graph computes, in order, the values that it is computed from."""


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
    at_hand: Callable[[str], bool],
    is_size: Callable[[str], bool],
) -> Region:
    """Goes back from `results` in both graphs, until they read the same values.

    A name means the same in both. `at_hand` says whether the rewritten graph can supply a value,
    and `is_size` whether it is an integer, for which the latest values at hand will do.
    """
    order = {name: index for index, name in enumerate(original)}
    graphs, inputs = (original, rewritten), dict[str, None]()
    computed: tuple[set[str], set[str]] = (set(), set())
    wanted: tuple[set[str], set[str]] = (set(), set())

    def compute(side: int, name: str) -> None:
        computed[side].add(name)
        wanted[side].update(read for read in graphs[side][name] if read not in computed[side])

    for side in (0, 1):
        for name in results:
            compute(side, name)
        wanted[side].difference_update(results)
    sizes: list[tuple[int, str]] = []
    while pending := wanted[0] | wanted[1]:
        # New values first, and then the latest: by its turn, all that want a value have said so.
        name = max(pending, key=lambda n: (order.get(n, len(order) if n in rewritten else -1), n))
        sides = [side for side in (0, 1) if name in wanted[side]]
        for side in sides:
            wanted[side].remove(name)
            if is_size(name) or name in inputs:
                sizes.append((side, name))
            elif name in graphs[side] and not (len(sides) == 2 and at_hand(name)):
                compute(side, name)
            elif at_hand(name):
                inputs[name] = None

    while sizes:
        side, name = sizes.pop()
        if name in computed[side]:
            continue
        if at_hand(name):
            inputs[name] = None
        elif name in graphs[side]:
            computed[side].add(name)
            sizes += ((side, read) for read in graphs[side][name])
    return Region(list(inputs), *computed)


def reaches(values: Iterable[str], graph: Reads, ends: Collection[str]) -> set[str]:
    """`values` and all that they are computed from, short of `ends`."""
    found, pending = set(), list(values)
    while pending:
        if (name := pending.pop()) not in found and name not in ends:
            found.add(name)
            pending += graph.get(name, ())
    return found
