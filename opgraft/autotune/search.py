"""Finds the fastest correct candidate of one site, and times it beside the original."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from opgraft.autotune.sites import Bench, Site, Timer
from opgraft.declarations.kernel import Knobs, Space, kernel_for
from opgraft.ir.schedule import Variant
from opgraft.lowering.tuning.file import Choice, Entry
from opgraft.verify.compare import Array, site_fault, site_tolerance

_ROUNDS, _FINAL_ROUNDS = 5, 21
_FINALISTS = 3
_MARGIN = 0.98
"""A smaller difference is taken for noise, and what the rule says stands."""
_SAMPLE = 1 << 18
"""Judging more elements takes longer than timing a candidate."""
_STEPS_PER_DOUBLING = 8
"""A kernel whose best is twice as slow as another's waits until that one is this far out."""


class CannotTune(Exception):
    """The message says why, to the user."""


class Found(NamedTuple):
    entry: Entry
    timed: int
    exhausted: bool
    """Whether every candidate was tried within the time."""
    wrong: list[str]
    unbuilt: int


def search(site: Site, bench: Bench, deadline: float, on_timed: Callable[[int], object]) -> Found:
    """The rule's choice and the original are timed even if `deadline` has passed."""
    candidates = Candidates(site)
    untuned = candidates.untuned
    bench.build(untuned.variant)
    if fault := fault_of(untuned.variant, site, bench, whole=False):
        raise CannotTune(f"the untuned kernel is wrong here: {fault}")
    original, baseline = bench.host_timer(None), bench.timer(untuned.variant)

    times: list[tuple[float, Candidate]] = []
    wrong, unbuilt, exhausted = [], 0, False
    while time.monotonic() < deadline and not exhausted:
        batch = candidates.take(bench.builders)
        built = _built(batch, bench)
        exhausted, unbuilt = not batch, unbuilt + len(batch) - len(built)
        for candidate in built:
            if time.monotonic() > deadline:
                break
            if fault := fault_of(candidate.variant, site, bench, whole=False):
                wrong.append(f"{candidate.choice}: {fault}")
                continue
            ratio = _relative(bench.timer(candidate.variant), baseline, candidates.fastest)
            candidates.record(candidate, ratio)
            times.append((ratio, candidate))
            on_timed(len(times) + 1)
    del baseline

    # The least of many noisy times is too low, so the best few are timed afresh.
    best = [c for ratio, c in sorted(times, key=lambda pair: pair[0]) if ratio < _MARGIN]
    finalists = [untuned, *best[:_FINALISTS]]
    timers = [bench.host_timer(candidate.variant) for candidate in finalists]
    seconds = _medians(list(filter(None, [*timers, original])), _FINAL_ROUNDS)
    winner = 0
    for index in sorted(range(1, len(finalists)), key=seconds.__getitem__):
        if seconds[index] >= _MARGIN * seconds[0]:
            break
        if not (fault := fault_of(finalists[index].variant, site, bench, whole=True)):
            winner = index
            break
        wrong.append(f"{finalists[index].choice}: {fault}")
    ratio = seconds[winner] / seconds[-1] if original else 0
    is_noise = _MARGIN < ratio < 1 / _MARGIN
    wins = site.untuned.is_profitable_at(site.tokens) if is_noise else ratio < 1
    entry = Entry(
        problem=site.key,
        tokens=site.tokens,
        faster="opgraft" if wins else "original",
        choice=finalists[winner].choice,
        tuned_us=_microseconds(seconds[winner]),
        untuned_us=_microseconds(seconds[0]),
        original_us=_microseconds(seconds[-1]) if original else None,
        device=bench.device,
    )
    return Found(entry, len(times) + 1, exhausted, wrong, unbuilt)


def _built(batch: Sequence[Candidate], bench: Bench) -> list[Candidate]:
    """A compiler may refuse a candidate, as when it needs more shared memory than we reckoned."""

    def builds(candidate: Candidate) -> bool:
        try:
            bench.build(candidate.variant)
        except Exception:
            return False
        return True

    with ThreadPoolExecutor(bench.builders) as pool:
        verdicts = list((pool.map if len(batch) > 1 else map)(builds, batch))
    return list(itertools.compress(batch, verdicts))


def _relative(timer: Timer, baseline: Timer, to_beat: float) -> float:
    """A new best must win twice, or a moment's noise would lead the search astray."""

    def ratio() -> float:
        before, own = _medians([baseline, timer], _ROUNDS)
        return own / before

    first = ratio()
    return max(first, ratio()) if first < to_beat else first


def _medians(timers: Sequence[Timer], rounds: int) -> list[float]:
    """They take turns, so that a noisy moment hits all alike. The first round warms up."""
    table = [[timer() for timer in timers] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*table, strict=True)]


def _microseconds(seconds: float) -> float:
    return float(f"{seconds * 1e6:.4g}")


def fault_of(variant: Variant, site: Site, bench: Bench, whole: bool) -> str | None:
    """Unless `whole`, a large result is judged on rows that are spread over it."""
    terms = site.op.terms if isinstance(site.op.terms, int) else 1
    kernel = kernel_for(site.target.kernels, site.op.pattern(), variant)
    tolerance = site_tolerance(terms, on_matrix_units=kernel.splits_weight)
    for ours, reference in zip(bench.results(variant), bench.references, strict=True):
        arrays = (ours, *reference)
        if not whole and ours.shape == reference.original.shape:
            arrays = (_sample(ours), _sample(reference.original), _sample(reference.exact))
        if fault := site_fault(site.op.pattern(), *arrays, None, tolerance):
            return fault
    return None


def _sample(array: Array) -> Array:
    for axis in np.argsort(array.shape[:-1])[::-1]:
        count = max(array.shape[axis] * _SAMPLE // max(array.size, 1), 16)
        if count < array.shape[axis]:
            rows = np.linspace(0, array.shape[axis] - 1, count).round().astype(int)
            array = array[(slice(None),) * axis + (rows,)]
    return array


class Candidate(NamedTuple):
    choice: Choice
    variant: Variant


class Candidates:
    """Hands out a site's legal candidates, each once, those nearest to the fastest first."""

    def __init__(self, site: Site) -> None:
        self._site, self._seen = site, set[str]()
        found = site.spaces
        self._lattices = {space.kernel: _Lattice(space) for space in found}
        start = found[0].start
        self.untuned = Candidate(Choice(found[0].kernel, start), found[0].build(start).variant)
        self._seen.add(repr(self.untuned.variant))
        self.record(self.untuned, 1.0)

    def record(self, candidate: Candidate, relative_time: float) -> None:
        lattice = self._lattices[candidate.choice.kernel]
        if lattice.best_time is None or relative_time < lattice.best_time:
            lattice.best, lattice.best_time = candidate.choice.knobs, relative_time

    @property
    def fastest(self) -> float:
        """Relative to the rule's choice."""
        return min(lattice.best_time for lattice in self._lattices.values() if lattice.best_time)

    def take(self, count: int) -> list[Candidate]:
        return list(itertools.islice(self._nearest(), count))

    def _nearest(self) -> Iterator[Candidate]:
        lattices, fastest = list(self._lattices.values()), self.fastest
        ranks = []
        for lattice in lattices:
            slowdown = (lattice.best_time or fastest) / fastest
            ranks.append(lattice.distances() + _STEPS_PER_DOUBLING * math.log2(slowdown))
        owners = np.repeat(range(len(lattices)), [len(rank) for rank in ranks])
        places = np.concatenate([np.arange(len(rank)) for rank in ranks])
        merged = np.concatenate(ranks)
        for index in np.argsort(merged)[: np.isfinite(merged).sum()]:
            lattice = lattices[owners[index]]
            knobs, site = lattice.visit(places[index]), self._site
            variant = (kernel := lattice.space.build(knobs)).variant
            if repr(variant) in self._seen or not lattice.space.worth_trying(kernel):
                continue
            self._seen.add(repr(variant))
            if not kernel.excess(site.problem, site.target, site.tokens):
                yield Candidate(Choice(lattice.space.kernel, knobs), variant)


class _Lattice:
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
