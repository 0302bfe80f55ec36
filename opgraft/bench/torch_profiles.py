"""Reads where a torch call spends its time out of the profiler's trace."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.profiler import ProfilerActivity, profile

from opgraft.bench.contests import Span, Work
from opgraft.hosts.fx import internals

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_GENERATED = ("cpp_fused", "triton_")
_GENERATED_PREFIX = re.compile(r"^(cpp|triton_[a-z]+)_fused_+")
_OP = re.compile(r"\w+::\w+$")
_NUMBER_OR_ARGUMENTS = re.compile(r"^void |\(anonymous namespace\)::|_\d+$|[<(].*")


class _Arguments(msgspec.Struct):
    correlation: int = 0
    call_id: str | None = None
    grid: tuple[int, ...] = ()


class _Event(msgspec.Struct):
    """Its times are in microseconds."""

    name: str = ""
    cat: str = ""
    ts: float = 0
    dur: float = 0
    args: _Arguments = msgspec.field(default_factory=_Arguments)

    def span(self, microseconds: float) -> Span:
        name = _NUMBER_OR_ARGUMENTS.sub("", self.name).removeprefix("opgraft::").strip()
        name = _GENERATED_PREFIX.sub("Inductor: ", name)
        return Span(name, microseconds / 1e3, self.args.call_id)


class _Trace(msgspec.Struct, rename={"events": "traceEvents"}):
    events: list[_Event]


def spans_of(
    run: Work, ungraphed: Work, device: torch.device, is_ours: bool, count: int
) -> list[Span]:
    """`ungraphed` is one run that launches each kernel of its CUDA graphs by itself."""
    events = traced(run, count, device, is_ours)
    if device.type != "cuda":
        return [op.span(op.dur) for op in _outermost_ops(events)]
    kernels = [*gpu_kernels(events)]
    if all(op for _, op, _ in kernels):
        return [op.span(time) for _, op, time in kernels if op]

    # A replay shows no op. Kernels of one name come in the same order without the graph, though.
    with internals.inductor_config.patch({"triton.force_cudagraphs_warmup": True}):
        separate = gpu_kernels(traced(ungraphed, 1, device, is_ours))
    ops: dict[str, list[_Event]] = defaultdict(list)
    for kernel, op in ((kernel, op) for kernel, op, _ in separate if op):
        ops[kernel.name].append(op)
    outside = Counter(kernel.name for kernel, op, _ in kernels if op)  # As a prompt's are.
    inside = {name: itertools.cycle(own[outside[name] // count :]) for name, own in ops.items()}
    return [
        (op or next(inside.get(kernel.name, iter(())), kernel)).span(time)
        for kernel, op, time in kernels
    ]


def traced(run: Work, count: int, device: torch.device, is_ours: bool) -> list[_Event]:
    """The profiler keeps our calls' ids only along with all ops' shapes."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop.
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    wait = torch.get_device_module(device).synchronize
    wait(device)
    with _naming_cpp_kernels(), profile(activities=activities, record_shapes=is_ours) as profiler:
        for _ in range(count):
            run()
        wait(device)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = msgspec.json.decode(path.read_bytes(), type=_Trace).events
    return sorted(events, key=lambda event: (event.ts, -event.dur))


def _outermost_ops(events: Sequence[_Event]) -> list[_Event]:
    ops: list[_Event] = []
    for event in (event for event in events if event.cat == "cpu_op"):
        # A replay has a range for each of its calls inside it.
        is_op = _OP.match(event.name) and not event.name.startswith("opgraft::Replay")
        is_outermost = not ops or event.ts >= ops[-1].ts + ops[-1].dur
        if (is_op or event.name.startswith(_GENERATED)) and is_outermost:
            ops.append(event)
    return ops


def gpu_kernels(events: Sequence[_Event]) -> Iterator[tuple[_Event, _Event | None, float]]:
    """Each with the op that launched it, unless a graph did, and the time that it adds.

    With dependent launch a kernel starts long before its turn, so its own span says little.
    """
    ops, end = _outermost_ops(events), 0.0
    launches = {event.args.correlation: event for event in events if event.cat in _LAUNCHES}
    for kernel in sorted((e for e in events if e.cat in _ON_GPU), key=lambda e: e.ts + e.dur):
        launch, op = launches.get(kernel.args.correlation, kernel), None
        if "GraphLaunch" not in launch.name:
            index = bisect.bisect_right(ops, launch.ts, key=lambda op: op.ts) - 1
            op = (
                ops[index] if index >= 0 and launch.ts <= ops[index].ts + ops[index].dur else kernel
            )
        yield kernel, op, kernel.ts + kernel.dur - max(kernel.ts, end)
        end = kernel.ts + kernel.dur


@contextlib.contextmanager
def _naming_cpp_kernels() -> Iterator[None]:
    """Inductor's own setting for this would change the code that is timed."""

    def named(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with internals.RecordFunctionFast(name):
                return kernel(*arguments)

        return call

    kernels = [
        (vars(module), name, kernel)
        for module in dict.fromkeys(internals.PyCodeCache.modules)
        for name, kernel in vars(module).items()
        if name.startswith(_GENERATED[0])
    ]
    try:
        for names, name, kernel in kernels:
            names[name] = named(name, kernel)
        yield
    finally:
        for names, name, kernel in kernels:
            names[name] = kernel
