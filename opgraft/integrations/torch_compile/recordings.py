"""Compiles a recording, each distinct subgraph once, and runs it without guards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.recording import Recording, Stage
from opgraft.hosts.fx.subgraphs import DynamicSizes
from opgraft.integrations.torch_compile import graphs
from opgraft.integrations.torch_compile.backend import compile_graph
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.report.workload import as_decode_step
from opgraft.runtime.replay import Replay
from opgraft.runtime.runs import Call, Run, View

Sizes = Mapping[str, int]


class _Compiled(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    report: Report
    run: Run | None
    paths: tuple[str, ...]
    """Those of the stage that it was compiled for, which its report has."""
    holds_at: Callable[[Sizes], bool]


class _Replayed(NamedTuple):
    """Consecutive stages that are each one run, as one."""

    replay: Replay
    inputs: list[int]
    """Those that earlier stages make."""
    given: list[int]
    """The recording's own inputs and captured tensors, which come after those."""
    outputs: list[int]

    def function(self, tensors: Mapping[int, Tensor]) -> Callable[..., Sequence[Tensor]]:
        """It looks at layouts only when a given tensor has moved, as by a write to its `data`."""
        given = [tensors[number] for number in self.given]
        binding, known, held = None, None, list[Tensor]()

        def call(*made: Any) -> Sequence[Tensor]:
            nonlocal binding, known
            inputs, addresses = [*made, *given], [*map(Tensor.data_ptr, given)]
            if not binding or addresses != known:
                binding, known = self.replay.binding_for(inputs), addresses
                held[:] = map(Tensor.detach, given)  # So that no other tensor gets their addresses.
            return binding(inputs)

        return call


class Program:
    """A recording's stages, compiled."""

    def __init__(self, recording: Recording, compiled: Sequence[_Compiled], sizes: Sizes) -> None:
        self._stages = [*zip(recording.stages, compiled, strict=True)]
        self._result = recording.result
        self._guards = {recording.holds_at, *(part.holds_at for part in compiled)}
        self._parts: list[_Replayed | tuple[Stage, _Compiled]] = []
        end, given = 0, {*recording.inputs, *recording.captured}
        for are_runs, group in itertools.groupby(self._stages, lambda pair: bool(pair[1].run)):
            end += len(pairs := [*group])
            needed = {self._result, *(n for stage in recording.stages[end:] for n in stage.inputs)}
            self._parts += [_joined(pairs, [*sizes], given, needed)] if are_runs else pairs

    def holds_at(self, sizes: Sizes) -> bool:
        return all(guard(sizes) for guard in self._guards)

    def bound(self, sizes: Sizes, inputs: Mapping[int, Tensor]) -> Callable[[], Tensor]:
        """`inputs` has the recording's inputs and captured tensors, by their numbers."""
        counts, result = [*sizes.values()], self._result
        calls = [
            (part.function(inputs), part.inputs, part.outputs)
            if isinstance(part, _Replayed)
            else (part[1].function, part[0].inputs, part[0].outputs)
            for part in self._parts
        ]
        # Between two steps the caches are cold, and even touching a tensor takes time.
        read = {result, *(number for _, reads, _ in calls for number in reads)}
        given = {number: tensor for number, tensor in inputs.items() if number in read}

        def run() -> Tensor:
            values = dict(given)
            for function, reads, writes in calls:
                results = function(*counts, *map(values.__getitem__, reads))
                values.update(zip(writes, results, strict=True))
            return values[result]

        return run

    def report(self) -> Report:
        """Of the whole call, with each layer's sites under that layer's path."""
        parts = [_report_for(stage, part) for stage, part in self._stages]
        return merged(parts, parts[0].target, parts[0].policy, [])


def _joined(
    pairs: Sequence[tuple[Stage, _Compiled]], sizes: list[str], given: set[int], needed: set[int]
) -> _Replayed:
    """Its values go by their numbers in the recording."""
    made = {number for stage, _ in pairs for number in stage.outputs}
    read = {number for stage, _ in pairs for number in stage.inputs} - made
    inputs, own, outputs = sorted(read - given), sorted(read & given), sorted(made & needed)
    steps: list[Call | View] = []
    for index, (stage, part) in enumerate(pairs):
        assert part.run
        names = [*sizes, *map(str, stage.inputs), *map(str, stage.outputs)]
        steps += part.run.renamed_steps(names, f"{index}.")
    run = Run([*sizes, *map(str, inputs), *map(str, own)], steps, [*map(str, outputs)])
    return _Replayed(Replay(run), inputs, own, outputs)


def _report_for(stage: Stage, compiled: _Compiled) -> Report:
    paths, sites = dict(zip(compiled.paths, stage.paths, strict=True)), []
    for site in compiled.report.sites:
        path, bracket, line = site.location.rpartition(" (")
        sites.append(replace(site, location=paths.get(path, path) + bracket + line))
    graphs = [as_decode_step(graph) for graph in compiled.report.graphs]
    report = replace(compiled.report, sites=sites, graphs=graphs)
    report.files.update(compiled.report.files)
    return report


class Compiler:
    """Keeps what it has compiled, which holds no tensor."""

    def __init__(self, options: Options) -> None:
        self.options = options
        # The caller captures the whole call, where Inductor would capture each subgraph.
        self._settings = graphs.inductor_settings(options) | {"triton.cudagraphs": False}
        self._compiled: dict[object, list[_Compiled]] = {}

    def lacks(self, recording: Recording, sizes: Sizes) -> bool:
        return not all(self._find(stage, sizes) for stage in recording.stages)

    def program(self, recording: Recording, sizes: Sizes, typical: Sizes) -> Program:
        """It is right at `sizes`. Its kernels are planned for `typical` ones, if that allows it."""
        parts = [self._part(stage, sizes, typical) for stage in recording.stages]
        return Program(recording, parts, sizes)

    def _part(self, stage: Stage, sizes: Sizes, typical: Sizes) -> _Compiled:
        if part := self._find(stage, sizes):
            return part
        known = self._compiled.setdefault(self._key(stage, sizes), [])
        known.append(self._compile(stage, typical))
        if not known[-1].holds_at(sizes):
            known.append(self._compile(stage, sizes))
        return known[-1]

    def _key(self, stage: Stage, sizes: Sizes) -> object:
        # A check runs at a compiled call's first use, so each layer then needs its own.
        return stage.subgraph, *sizes, self.options.verify and stage.paths

    def _find(self, stage: Stage, sizes: Sizes) -> _Compiled | None:
        known = self._compiled.get(self._key(stage, sizes), ())
        return next((part for part in known if part.holds_at(sizes)), None)

    def _compile(self, stage: Stage, hints: Sizes) -> _Compiled:
        sizes = DynamicSizes(hints)
        graph, inputs = stage.subgraph.as_fx(sizes, stage.paths)
        on_gpu = any(layout.device.type == "cuda" for _, layout in stage.subgraph.inputs)
        with internals.tracing(internals.TracingContext(sizes.fake_mode)):
            function, report, run = compile_graph(
                graph, inputs, self.options, self._settings, on_gpu, inner_compile=_inner_compile
            )
        return _Compiled(function, report, run, stage.paths, sizes.guards())


def _inner_compile(graph: torch.fx.GraphModule, inputs: Sequence[Any], **named: Any) -> Any:
    """A layout says whether its tensor is aligned, so no call need check, or copy a weight."""
    tensors = [index for index, value in enumerate(inputs) if isinstance(value, Tensor)]
    return internals.compile_fx_inner(graph, inputs, **{**named, "static_input_idxs": tensors})
