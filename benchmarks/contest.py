"""Whole models under several backends: each is built and checked in its own process, then timed."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import workers
from checks import require_cuda_graphs, require_grafted
from results import Recorder, Row
from timing import device_seconds, medians, seconds, seconds_between_events

import opgraft
from opgraft.bench.torch_profiles import gpu_kernels, traced

ROUNDS = 9
USABLE_MEMORY = 0.92
METHOD = (
    f"{workers.METHOD} Times are medians of {ROUNDS} rounds in which the backends take turns. "
    "`ms` is over calls made back to back, includes any wait for the host, and decides the "
    "targets. `gpu_ms` has the calls queued beforehand. `peak_bytes` is the most that torch had "
    "allocated once the compile was over, the recording of the CUDA graph included."
)

Figures = dict[str, dict[str, Any]]
"""What was measured, for each backend."""


def compile_arguments(backend: str, device: str) -> dict[str, Any]:
    """`backend` is `opgraft`, `eager`, `inductor`, or one of Inductor's modes."""
    if backend == "opgraft":
        options = {"mode": "reduce-overhead" if device == "cuda" else None, "strict": True}
        return {"backend": "opgraft", "options": options, "fullgraph": True}
    if backend == "eager":
        return {"disable": True}
    return {"mode": None if backend == "inductor" else backend, "fullgraph": True}


class Contender:
    """A subclass builds, warms up and checks in `__init__`, so a wrong one is never timed."""

    calls = 32

    def __init__(self, backend: str, device: str) -> None:
        self.backend, self.device, self.facts = backend, device, {}

    def run(self) -> object:
        raise NotImplementedError

    def warm_up(self, grafted: Mapping[str, int]) -> None:
        """Inductor compiles in the first call, records in the second, and replays from then on."""
        self.facts["first_call_seconds"] = seconds(self.run, self.device)
        if self.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for _ in range(3):
                self.run()
            self.facts["peak_bytes"] = torch.cuda.max_memory_allocated()
            require_cuda_graphs()
        if self.backend == "opgraft":
            report = opgraft.reports()[-1]
            require_grafted(report, grafted)
            self.facts["report"] = str(report).splitlines()[1]

    def described(self) -> dict[str, Any]:
        return self.facts

    def ms(self) -> float:
        # After a pause the first launches are slow and the GPU idles, which a long run would hide.
        for _ in range(max(self.calls // 4, 1)):
            self.run()
        clock = seconds_between_events if self.device == "cuda" else partial(seconds, device="cpu")
        return clock(self._repeat) / self.calls * 1e3

    def gpu_ms(self) -> float:
        return device_seconds(self._repeat, self.device) / self.calls * 1e3

    def _repeat(self) -> None:
        for _ in range(self.calls):
            self.run()

    def kernels(self) -> list[tuple[str, float]]:
        """The grid and name of each that one call launches, and the microseconds that it adds."""
        events = traced(self.run, 1, torch.device(self.device), is_ours=False)
        return [
            (f"{math.prod(kernel.args.grid):7}  {kernel.name}", time)
            for kernel, _, time in gpu_kernels(events)
            if kernel.cat == "kernel"
        ]


@dataclass
class Case:
    name: str
    contender: Callable[[str], Contender]
    backends: Sequence[str]
    process_bytes: float
    judge: Callable[[str, Figures], Row]
    cold: bool = False
    """Whether each backend compiles with empty caches, and with the machine to itself."""
    may_fail: Sequence[str] = ()
    """Backends whose failure is noted in the row, which is then judged without them."""


def compared(name: str, figures: Figures) -> Row:
    ours = figures["opgraft"]["ms"]
    if len(figures) == 1:
        return Row(name, 1, f"{ours:.3g} ms, with no peer", contenders=figures)
    best = min(peer["ms"] for backend, peer in figures.items() if backend != "opgraft")
    return Row(name, best / ours, f"{ours:.3g} ms against {best:.3g}", contenders=figures)


def in_waves(cases: Sequence[Case], room: float, cores: int) -> list[list[Case]]:
    """As few groups as fit in memory, the largest cases first.

    Each worker has two cores at least, so that an autotuner's launches are not held up.
    """

    def fit(*some: Case) -> bool:
        return size(*some) <= room and 2 * sum(len(c.backends) for c in some) <= cores

    def size(*some: Case) -> float:
        return sum(case.process_bytes * len(case.backends) for case in some)

    waves: list[list[Case]] = []
    for case in sorted((case for case in cases if not case.cold), key=size, reverse=True):
        if wave := next((wave for wave in waves if fit(*wave, case)), None):
            wave.append(case)
        else:
            waves.append([case])
    return [[case] for case in cases if case.cold] + waves


def hold(
    cases: Sequence[Case], recorder: Recorder, device: str, patience: float, profiles: bool = False
) -> None:
    on_gpu = device == "cuda"
    room = USABLE_MEMORY * torch.cuda.get_device_properties(0).total_memory if on_gpu else 0
    recorder.reserve([case.name for case in cases])
    for wave in in_waves(cases, room, os.cpu_count() or 1):
        factories = [partial(c.contender, backend) for c in wave for backend in c.backends]
        threads = 4 if on_gpu and not wave[0].cold else None
        with workers.built(factories, patience, None, threads, wave[0].cold) as remotes:
            unclaimed, profiled = iter(remotes), []
            for case in wave:
                team = {backend: next(unclaimed) for backend in case.backends}
                with recorder.attempt(case.name):
                    failed = {b: e for b in case.may_fail if (e := _failure(team.get(b)))}
                    team = {b: remote for b, remote in team.items() if b not in failed}
                    row = case.judge(case.name, _measure(team, on_gpu))
                    row.facts = row.facts | ({"failed": failed} if failed else {})
                    row.note += "".join(f", and {backend} failed" for backend in failed)
                    recorder.add(row)
                    print(f"{row.name}: {row.ratio:.2f}x, {row.note}", flush=True)
                    if on_gpu:
                        profiled.append((row, team))
            # Last, since launches stay slower once a profiler has been attached.
            _count_kernels(profiled)
            for row, team in profiled:
                recorder.add(row)
                if profiles:
                    _show_kernels(row.name, team["opgraft"])
    _show_backends([row for row in recorder.table.rows if row.name in {c.name for c in cases}])
    recorder.finish()


def _failure(remote: workers.Remote | None) -> str:
    error = remote.built.exception() if remote else None
    return repr(error)[:200] if error else ""


def _measure(team: Mapping[str, workers.Remote], detailed: bool) -> Figures:
    figures = {backend: remote.call("described") for backend, remote in team.items()}
    for clock in ("ms", "gpu_ms") if detailed else ("ms",):
        timers = {backend: partial(remote.call, clock) for backend, remote in team.items()}
        for backend, time in medians(timers, ROUNDS if clock == "ms" else 3).items():
            figures[backend][clock] = time
    return figures


def _count_kernels(teams: Sequence[tuple[Row, Mapping[str, workers.Remote]]]) -> None:
    started = []
    for row, team in teams:
        for backend, remote in team.items():
            with _only_reported():
                started.append((row, backend, remote.start("kernels")))
    for row, backend, future in started:
        with _only_reported():
            row.contenders[backend]["kernels"] = len(future.result(workers.SECONDS_TO_ANSWER))


def _show_kernels(title: str, remote: workers.Remote) -> None:
    """No other worker may run meanwhile: its turns on the GPU would count for our kernels."""
    with _only_reported():
        kernels = remote.call("kernels")
        print(f"\n{title}: launches, the us that each adds, workgroups and the kernel")
        for name, count in Counter(name for name, _ in kernels).items():
            mean = sum(time for other, time in kernels if other == name) / count
            print(f"{count:5} {mean:8.1f}  {name[:70]}")


@contextlib.contextmanager
def _only_reported() -> Iterator[None]:
    """A profiler that does not work here should not cost the timings."""
    try:
        yield
    except Exception:
        traceback.print_exc()


def _show_backends(rows: Sequence[Row]) -> None:
    for row in rows:
        print(row.name)
        for backend, figures in row.contenders.items():
            numbers = (f"{k} {v:.4g}" for k, v in figures.items() if isinstance(v, int | float))
            print(f"  {backend:16}", *numbers, figures.get("report", ""), sep="  ")
