"""Our pipeline as one of Inductor's post-grad passes, and what it leaves: a report, and kernels."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
import torch
from torch.fx import Graph, GraphModule, Node

from opgraft.hosts.fx.grafter import Graft
from opgraft.hosts.fx.host import FxHost, parts_of
from opgraft.hosts.fx.in_place import fuse_counter_updates, update_in_place
from opgraft.hosts.fx.internals import CustomGraphPass, counters, triton_cache_dir
from opgraft.hosts.fx.locations import locate
from opgraft.hosts.fx.sizes import describe_marks, hints
from opgraft.hosts.fx.types import TORCH_DTYPES, dtype_name
from opgraft.integrations.torch_compile.runs import Runs, merge_runs
from opgraft.integrations.torch_compile.whole_matmuls import (
    decompose_matmuls,
    keep_int8_products,
    pad_matmuls,
)
from opgraft.ir.fused import custom_ops
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.report import Report
from opgraft.runtime import replay
from opgraft.runtime.launch import bind
from opgraft.runtime.specs import Layout
from opgraft.targets.schema import Target
from opgraft.verify.torch.subgraphs import snapshot

_REPORT_PREFIX = "opgraft report "
"""On a cache hit Inductor skips our pass, but adds the counters that it had added the first time.

So the pass leaves its report in a counter's name, and it is stored and shared with the cache entry.
"""


class TracedCall(NamedTuple):
    pattern: str
    spec: str
    device: str
    operands: tuple[tuple[tuple[int, ...], tuple[int, ...], str], ...]
    """The shape, strides and type of each, in the call that was traced."""

    @property
    def layouts(self) -> list[Layout]:
        return [
            (torch.Size(shape), strides, TORCH_DTYPES[dtype], torch.device(self.device))
            for shape, strides, dtype in self.operands
        ]


class Outcome(NamedTuple):
    report: Report
    calls: list[TracedCall]
    runs: Runs


@dataclass(frozen=True)
class GraftPass(CustomGraphPass):
    target: Target
    options: Options
    device_type: str
    cuda_graphs: bool
    pads: bool
    """Whether Inductor's shape padding was held back for us."""
    context: str
    """What else our decisions and reports depend on, and Inductor's cache key leaves out."""

    def __call__(self, graph: Graph) -> None:
        options = self.options
        before = snapshot(graph) if options.verify else None
        host = FxHost(
            graph,
            device_type=self.device_type,
            cuda_graphs=self.cuda_graphs,
            fallback=not options.strict,
        )
        report = driver.run(host, self.target, options)
        calls = traced_calls(host.grafts)
        if before:
            from opgraft.verify.torch import site_checks  # Its imports take most of a second.

            site_checks.install(before, host, options)
        elif updating := [graft for graft in host.grafts if graft.op.updates]:
            for graft in updating:
                update_in_place(graft)
            fuse_counter_updates(graph)
        outcome = Outcome(report, calls, Runs() if before else merge_runs(graph, host.grafts))
        keep_int8_products(graph)
        decompose_matmuls(graph)
        if self.pads:
            pad_matmuls(graph)
        counters["inductor"][_REPORT_PREFIX + msgspec.json.encode(outcome).decode()] += 1

    def uuid(self) -> str | None:
        """None keeps the graph out of the cache.

        Checks are held in memory, and we cannot see all that a user's planner depends on.
        """
        patterns = [(kind.pattern(), kind.definition) for kind in custom_ops()]
        if self.options.verify or any(own.version is None for _, own in patterns):
            return None
        versions = [(name, own.digest, [*own.kernels]) for name, own in patterns]
        return _digest(repr((_package_digest(), self, versions)))


@dataclass(frozen=True)
class PassChain(CustomGraphPass):
    """The user's own pass and then ours. torch 2.11 takes only one pass in each place."""

    passes: tuple[Any, ...]

    def __call__(self, graph: Graph) -> None:
        for graph_pass in self.passes:
            graph_pass(graph)

    def uuid(self) -> tuple[object, ...] | None:
        ids = tuple(p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.passes)
        return ids if all(ids) else None


def context_digest(module: GraphModule, inputs: Sequence[Any]) -> str:
    locations = [locate(node) for part in parts_of(module) for node in part.graph.nodes]
    packing = torch.backends.cpu.get_cpu_capability()  # The order of a CPU's int4 codes follows it.
    return _digest(repr(locations) + describe_marks(inputs) + packing)


def take_outcomes() -> list[Outcome]:
    """Those that passes or cache hits have left since the last call."""
    names = [name for name in counters["inductor"] if name.startswith(_REPORT_PREFIX)]
    return [
        msgspec.json.decode(name.removeprefix(_REPORT_PREFIX), type=Outcome)
        for name in names
        for _ in range(counters["inductor"].pop(name))
    ]


@functools.cache
def _package_digest() -> str:
    package = Path(driver.__file__).parents[1]
    sources = sorted(file for file in package.rglob("*") if file.suffix in (".py", ".h"))
    return _digest("".join(file.read_text(encoding="utf-8") for file in sources))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def traced_calls(grafts: Sequence[Graft]) -> list[TracedCall]:
    """Each once. One with a size that depends on data is built when it runs."""
    calls: dict[TracedCall, None] = {}
    for graft in grafts:
        tensors = [node.meta["val"] for node in cast(list[Node], graft.call.args[0])]
        layouts = ((t.shape, t.stride(), dtype_name(t.dtype)) for t in tensors)
        operands = tuple((hints(shape), hints(strides), t) for shape, strides, t in layouts)
        if all(None not in (*shape, *strides) for shape, strides, _ in operands):
            spec, device = str(graft.call.args[1]), str(tensors[0].device)
            calls[TracedCall(graft.op.pattern(), spec, device, operands)] = None
    return list(calls)


def build_kernels(calls: Sequence[TracedCall], replays: bool = False) -> None:
    """While the graph is compiled, when a failure can still leave it to Inductor."""
    # A C++ compiler is a process of its own. Triton's is not known to be safe in threads.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        builds: list[Future[Any]] = [pool.submit(replay.library)] if replays else []
        builds += [pool.submit(_build, call) for call in calls if call.device == "cpu"]
    for build in builds:
        build.result()
    for call in calls:
        if call.device != "cpu":
            # Inductor sets it only on a cache miss, so the next process would look elsewhere.
            index = torch.device(call.device).index or 0
            os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(index))
            _build(call)


def _build(call: TracedCall) -> None:
    bind(call.pattern, call.spec, call.layouts)
