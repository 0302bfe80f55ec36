"""Hands out a site's legal candidates, each once, those nearest to the fastest so far first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opgraft.autotune.sites import Site
from opgraft.declarations.kernel import Knobs, Space
from opgraft.ir.schedule import Variant
from opgraft.lowering.tuning.table import Choice

_STEPS_PER_DOUBLING = 8
"""A kernel whose best is twice as slow as another's waits until that one is this far out."""


class Candidate(NamedTuple):
    choice: Choice
    variant: Variant


class Candidates:
    def __init__(self, site: Site) -> None:
        self._site, self._seen = site, set[str]()
        found = site.spaces
        self._walks = {space.kernel: _Walk(space) for space in found}
        start = found[0].start
        self.ruled = Candidate(Choice(found[0].kernel, start), found[0].build(start).variant)
        self._seen.add(repr(self.ruled.variant))
        self.record(self.ruled, 1.0)

    def record(self, candidate: Candidate, relative_time: float) -> None:
        walk = self._walks[candidate.choice.kernel]
        if walk.best_time is None or relative_time < walk.best_time:
            walk.best, walk.best_time = candidate.choice.knobs, relative_time

    @property
    def fastest(self) -> float:
        """Relative to the rule's choice."""
        return min(walk.best_time for walk in self._walks.values() if walk.best_time)

    def take(self, count: int) -> list[Candidate]:
        return list(itertools.islice(self._nearest(), count))

    def _nearest(self) -> Iterator[Candidate]:
        walks, fastest = list(self._walks.values()), self.fastest
        handicaps = (
            _STEPS_PER_DOUBLING * math.log2((w.best_time or fastest) / fastest) for w in walks
        )
        ranks = [
            walk.distances() + handicap for walk, handicap in zip(walks, handicaps, strict=True)
        ]
        owners = np.repeat(range(len(walks)), [len(rank) for rank in ranks])
        places = np.concatenate([np.arange(len(rank)) for rank in ranks])
        merged = np.concatenate(ranks)
        for index in np.argsort(merged)[: np.isfinite(merged).sum()]:
            walk = walks[owners[index]]
            knobs, site = walk.visit(places[index]), self._site
            variant = (kernel := walk.space.build(knobs)).variant
            if repr(variant) in self._seen or not walk.space.worth_trying(kernel):
                continue
            self._seen.add(repr(variant))
            if not kernel.excess(site.problem, site.target, site.tokens):
                yield Candidate(Choice(walk.space.kernel, knobs), variant)


class _Walk:
    """A space as a lattice, with an axis for each knob."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.best: Knobs = space.start
        self.best_time: float | None = None
        sides = [len(knob.tried) for knob in space.knobs.values()]
        self._points = np.indices(sides).reshape(len(sides), -1).T
        # Under one step, so it only breaks ties. A point that was visited is infinitely far.
        self._offsets = np.random.default_rng(0).random(len(self._points))

    def distances(self) -> np.typing.NDArray[np.float64]:
        centre = [knob.tried.index(self.best[name]) for name, knob in self.space.knobs.items()]
        return np.asarray(np.abs(self._points - centre).sum(1) + self._offsets)

    def visit(self, place: int) -> dict[str, int]:
        self._offsets[place] = np.inf
        steps = zip(self.space.knobs.items(), self._points[place], strict=True)
        return {name: knob.tried[step] for (name, knob), step in steps}
