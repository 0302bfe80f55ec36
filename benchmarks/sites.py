"""Single sites: opgraft's kernel beside a peer, and the default policy beside Inductor."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import workers
from checks import in_float64, require_accurate, require_cuda_graphs, require_grafted
from results import DEFAULT_POLICY_FLOOR, Recorder, Row, at_least
from timing import Work, device_seconds, medians
from torch import Tensor
from torch.utils._pytree import tree_leaves

import opgraft

STREAMED_BYTES = 300e6
"""Each timing goes through this much of different operands, so that no cache holds them."""
ROUNDS, REPLAYS = 15, 4
CASES_AT_ONCE = {"cuda": 56, "cpu": 8}
METHOD = (
    "Each contender makes several calls in a row, on different operands, in one compiled graph. On "
    "a GPU that is a CUDA graph (reduce-overhead, or captured for eager), and "
    f"{REPLAYS} replays are queued beforehand and timed between events, which leaves out the host. "
    f"Times are medians of {ROUNDS} rounds in which the contenders take turns. `opgraft` is the "
    "default policy where that grafts the site, and policy=always elsewhere. Before timing, the "
    "first and last call's results must be within twice eager's relative L2 error against float64, "
    f"and every site must be grafted. {workers.METHOD}"
)


@dataclass
class Site:
    pattern: str
    function: Callable[..., Any]
    calls: Sequence[Sequence[Tensor]]
    error_floor: float = 1e-6


@dataclass
class Case:
    name: str
    site: Callable[[], Site]
    """Called in a worker, with the table's device as the default."""
    peer: str
    """`eager`, `Inductor`, or `copy` for a device copy of as many bytes."""
    at_least: float | None = None
    facts: dict[str, Any] = field(default_factory=dict)


def streamed(call_bytes: int, most: int) -> range:
    return range(min(max(round(STREAMED_BYTES / call_bytes), 2), most))


def sizes(shape: str) -> list[int]:
    return [int(size) for size in shape.split("x")]


def counted(tokens: int) -> str:
    return f"{tokens} token{'s' * (tokens != 1)}"


def in_a_row(function: Callable[..., Any], calls: Sequence[Sequence[Tensor]]) -> list[Any]:
    return [function(*arguments) for arguments in calls]


class Contenders:
    """Compiles and checks in `__init__`, so a wrong one is never timed."""

    def __init__(self, case: Case, device: str) -> None:
        with torch.device(device):
            self.site = site = case.site()
        self.device, self.works, self.figures = device, {}, {}
        # A worker compiles one function for all of its cases.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        for tensor in tree_leaves(site.calls):
            torch._dynamo.mark_static_address(tensor)  # Or each replay would copy it.
        checked = [site.calls[0], site.calls[-1]]
        eager = tree_leaves(in_a_row(site.function, checked))
        exact = tree_leaves([in_float64(site.function, call) for call in checked])
        self.bytes_moved = sum(t.nbytes for t in tree_leaves([checked, eager])) // len(checked)

        add = partial(self._add_compiled, eager, exact)
        mode = "reduce-overhead" if device == "cuda" else None
        add("Inductor", mode=mode)
        add("default policy", backend="opgraft", options={"mode": mode, "strict": True})
        self.by_default = opgraft.reports()[-1].fused[site.pattern] >= len(site.calls)
        if not self.by_default:
            options = {"mode": mode, "strict": True, "policy": "always"}
            add("opgraft", backend="opgraft", options=options)
        require_grafted(opgraft.reports()[-1], {site.pattern: len(site.calls)})

        if case.peer == "eager":
            self.works["eager"] = self._captured(partial(in_a_row, site.function, site.calls))
        elif case.peer == "copy":
            like = {"dtype": torch.uint8, "device": device}
            pairs = [torch.randint(256, (2, self.bytes_moved // 2), **like) for _ in site.calls]
            self.works["copy"] = partial(in_a_row, Tensor.copy_, [pair.unbind() for pair in pairs])
            self.works["copy, captured"] = self._captured(self.works["copy"])
        del eager, exact, add
        torch.cuda.empty_cache()

    def _add_compiled(
        self, eager: list[Tensor], exact: list[Tensor], name: str, **arguments: Any
    ) -> None:
        compiled = torch.compile(in_a_row, fullgraph=True, dynamic=False, **arguments)
        work = partial(compiled, self.site.function, self.site.calls)
        # Inductor compiles in the first call, records in the second, and replays from then on.
        work()
        work()
        results = work()
        require_cuda_graphs()
        ends = tree_leaves([results[0], results[-1]])
        self.figures[name] = {"error": require_accurate(ends, eager, exact, self.site.error_floor)}
        self.works[name] = work

    def _captured(self, work: Work) -> Work:
        if self.device == "cpu":
            return work
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def measure(self) -> tuple[dict[str, dict[str, float]], dict[str, Any]]:
        def replayed(work: Work) -> None:
            for _ in range(REPLAYS):
                work()

        timers = {
            name: partial(device_seconds, partial(replayed, work), self.device)
            for name, work in self.works.items()
        }
        for name, total in medians(timers, ROUNDS).items():
            time = total / REPLAYS / len(self.site.calls)
            rates = {"us": time * 1e6, "gb_s": self.bytes_moved / time / 1e9}
            self.figures[name] = {**rates, **self.figures.get(name, {})}
        figures = {"opgraft": self.figures["default policy"], **self.figures}
        return figures, {"calls": len(self.site.calls), "grafted_by_default": self.by_default}


def judge(case: Case, figures: Mapping[str, dict[str, float]], facts: dict[str, Any]) -> Row:
    ours = figures["opgraft"]["us"]
    theirs = min(one["us"] for name, one in figures.items() if name.startswith(case.peer))
    row = Row(case.name, theirs / ours, f"{ours:.1f} µs against {theirs:.1f}")
    row.contenders, row.facts = dict(figures), {**case.facts, **facts}
    if case.at_least:
        what = "share of a copy's rate" if case.peer == "copy" else "speed-up"
        row.targets.append(at_least(what, row.ratio, case.at_least))
    same_mode = figures["Inductor"]["us"] / figures["default policy"]["us"]
    row.targets.append(at_least("default policy", same_mode, DEFAULT_POLICY_FLOOR))
    return row


def measure(cases: Sequence[Case], recorder: Recorder, arguments: argparse.Namespace) -> None:
    device, processes = arguments.device, max((os.cpu_count() or 1) - 2, 1)
    for first in range(0, len(cases), CASES_AT_ONCE[device]):
        some = cases[first : first + CASES_AT_ONCE[device]]
        factories = [partial(Contenders, case, device) for case in some]
        with workers.built(factories, arguments.patience, processes, compile_threads=1) as remotes:
            for case, remote in zip(some, remotes, strict=True):
                with recorder.attempt(case.name):
                    recorder.add(judge(case, *remote.call("measure")))
    recorder.finish()
