"""Times contenders in turns, so that a noisy moment hits them all alike, and then profiles them."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from opgraft.common.garbage import uncollected
from opgraft.pipeline.options import Options
from opgraft.report import Report
from opgraft.report.benchmark import Measurement, Part, Timing
from opgraft.report.rows import Row, places_of, rows_of

Progress = Callable[[str], object]
Work = Callable[[], object]
OURS, AGREE = "opgraft", "The results agree."
READ_BYTES = 1 << 29
"""More than any cache holds."""
_LEAST_ROUNDS, _MOST_ROUNDS, _ROUND_SECONDS = 7, 41, 0.05
_FOR_AN_OUTLIER = 11
"""With fewer rounds, a single disturbed one hides even a large difference."""
_MOST_OVERHEAD_MS = 0.01
"""Of a profiler, for each op. Any more is a disturbance, which lengthens all ops alike."""
_MOST_PROFILED, _READS = 10, 7


class Span(NamedTuple):
    """One op or kernel in a profile."""

    name: str
    ms: float
    call_id: str | None = None
    """Only a grafted call has one."""


class Contender(NamedTuple):
    name: str
    run: Work
    bytes_read: int
    profile: Callable[[int], list[Span]]
    """Of so many runs."""


class Contest(NamedTuple):
    """Its contenders are built, and their results compared."""

    work: str
    ours: Contender
    peers: list[Contender]
    report: Report
    check: str
    tokens: int = 0


def timed(contest: Contest, budget: float, wait: Work = lambda: None) -> Measurement:
    """`wait` returns once the device is idle."""
    contenders = [contest.ours, *contest.peers]
    counts = [_runs_in_a_round(contender.run, wait) for contender in contenders]
    rounds: list[list[float]] = [[] for _ in contenders]

    def measurement() -> Measurement:
        pairs = zip(contenders, rounds, strict=True)
        ours, *peers = (Timing(one.name, [*ms], one.bytes_read) for one, ms in pairs)
        return Measurement(contest.work, ours, peers, contest.report, contest.check, contest.tokens)

    deadline = time.perf_counter() + budget
    for number in range(_MOST_ROUNDS):
        is_late = number >= _LEAST_ROUNDS and time.perf_counter() > deadline
        if is_late and (number >= _FOR_AN_OUTLIER or not measurement().is_unsteady):
            break
        for turn in range(len(contenders)):
            index = (number + turn) % len(contenders)  # Each gets every place in the order.
            rounds[index].append(seconds(contenders[index].run, wait, counts[index]) * 1e3)
    return measurement()


def adopted(line: str, options: Options) -> str:
    """The gain is that of the options that were timed."""
    usual = Options(mode=options.mode, strict=options.strict).given
    names = [name for name, value in options.given.items() if value != usual[name]]
    return f"{line} Give it the same {' and '.join(names)}." if names else line


def profiled(contest: Contest, measured: Measurement) -> Measurement:
    """It comes after all timing, since a GPU's launches stay slower once it has been profiled."""

    def with_parts(timing: Timing, contender: Contender) -> Timing:
        count = min(math.ceil(_ROUND_SECONDS * 1e3 / timing.ms), _MOST_PROFILED)
        spans = contender.profile(count)
        return replace(timing, parts=parts_of(spans, count, timing.ms, contest.report))

    pairs = zip(measured.peers, contest.peers, strict=True)
    peers = [with_parts(*pair) if pair[0] is measured.baseline else pair[0] for pair in pairs]
    return replace(measured, ours=with_parts(measured.ours, contest.ours), peers=peers)


def parts_of(spans: Sequence[Span], runs: int, ms: float, report: Report) -> list[Part]:
    """They add up to `ms`."""
    rows: dict[str | None, list[Row]] = defaultdict(list)
    for row in rows_of(report.sites, report.graphs):
        if row.call and row.first.lead.fused:
            rows[row.call.id].append(row)
    labels = {id_: (own[0].first.lead.pattern, places_of(own)) for id_, own in rows.items()}
    groups: dict[tuple[str, str, bool], list[float]] = defaultdict(list)
    overhead = min(_overhead([span.ms for span in spans], ms * runs), _MOST_OVERHEAD_MS)
    for name, span_ms, call_id in spans:
        groups[*labels.get(call_id, (name, "")), call_id is not None].append(
            max(span_ms - overhead, 0) / runs
        )
    busy = sum(map(sum, groups.values()))
    scale = ms / max(busy, ms)
    parts = [
        Part(name, "grafted" if is_ours else "op", sum(times) * scale, len(times) / runs, place)
        for (name, place, is_ours), times in groups.items()
    ]
    parts += [Part("between ops: Python and dispatch", "rest", ms - busy)] * (
        not overhead and busy < ms
    )
    return sorted(parts, key=lambda part: -part.ms)


def _overhead(times: Sequence[float], total: float) -> float:
    """What a profiler adds to each op. Less that, and not below 0, they fit in `total`."""
    excess, left = sum(times) - total, len(times)
    for shortest in sorted(times):
        if excess <= shortest * left:
            break
        excess, left = excess - shortest, left - 1
    return max(excess, 0) / max(left, 1)


def seconds(work: Work, wait: Work, count: int = 1) -> float:
    with uncollected():
        wait()
        start = time.perf_counter()
        for _ in range(count):
            work()
        wait()
        return (time.perf_counter() - start) / count


def _runs_in_a_round(run: Work, wait: Work) -> int:
    """It also warms up: a CUDA graph is recorded in the second call, and replayed in the third."""
    return math.ceil(_ROUND_SECONDS / min(seconds(run, wait) for _ in range(3)))


def bandwidth_gb_s(read: Work, size: int, wait: Work = lambda: None, count: int = 1) -> float:
    return size / min(seconds(read, wait, count) for _ in range(_READS)) / 1e9


def cpu_bandwidth_gb_s(threads: int) -> float:
    """NumPy's maximum is vectorised, and lets other threads run."""
    with ThreadPoolExecutor(threads) as pool:
        # Each thread touches its own pages first, which puts them near it.
        shares: Sequence[np.ndarray] = [
            *pool.map(lambda size: np.ones(size, np.uint8), [READ_BYTES // threads] * threads)
        ]
        return bandwidth_gb_s(lambda: [*pool.map(np.max, shares)], READ_BYTES)
