"""Benchmarks an ONNX file beside its rewrite, both in onnxruntime."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from opgraft.bench import contests
from opgraft.bench.contests import AGREE, OURS, Contender, Contest, Progress, Span
from opgraft.common.messages import counted
from opgraft.hosts.onnx import loading
from opgraft.hosts.onnx.genai import model_in
from opgraft.hosts.onnx.nodes import constant_tensor, subgraphs
from opgraft.integrations.onnxruntime.rewrite import load_inlined, save_grafted
from opgraft.pipeline.options import Options
from opgraft.report.benchmark import Benchmark
from opgraft.runtime.onnxruntime.library import library_for
from opgraft.targets.detect_cpu import cpu_name
from opgraft.verify.compare import Array, type_text
from opgraft.verify.onnx import sessions
from opgraft.verify.onnx.feeds import Given, Variation, feeds_for, given_files
from opgraft.verify.onnx.files import Pair
from opgraft.verify.onnx.input_shapes import caches_of
from opgraft.verify.verdict import NotEquivalent

_LOOKUPS = ("Gather", "GatherBlockQuantized", "Shape", "Size")
_FOLDED = ("Cast", "Identity", "Transpose", "DequantizeLinear")
_EXPERTS = ("MoE", "QMoE")
_WITH_BODIES = ("If", "Loop", "Scan")
_ADOPTION = "Run opgraft rewrite, and open the new file with opgraft.inference_session."
_FOR_FOLDERS = "Run opgraft rewrite, and give the new folder to onnxruntime-genai."


def benchmark(
    given: Path,
    inputs: Given,
    dims: Mapping[str, int],
    seed: int,
    options: Options,
    threads: int | None,
    budget: float,
    progress: Progress,
) -> Benchmark:
    source = model_in(given)
    feeds = _feeds(source, inputs, dims, seed)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as name:
        rewritten = (folder := Path(name)) / "rewritten.onnx"
        report = save_grafted(source, rewritten, options, progress=progress)
        report.files.update(given_files(inputs))
        verdict = Pair(source, rewritten, feeds, {}, seed, progress, True, options).verdict()
        if verdict.outcome == "differ":
            raise NotEquivalent(f"nothing was timed.\n{verdict}")
        check = AGREE if verdict else "The check cannot judge the results: see opgraft verify."

        def contender(title: str, file: Path, library: Path | None) -> Contender:
            opened = partial(
                sessions.open_session, file, library, takes_turns=True, threads=threads
            )
            try:
                session = opened()
            except sessions.ERRORS as error:
                raise ValueError(f"onnxruntime cannot load {source} on a CPU: {error}") from None
            weights = _weights_read(loading.load(file).model.graph)
            read = weights.total() + sum(array.nbytes for array in feeds.values())

            def profile(count: int) -> list[Span]:
                ids = {call.id for graph in report.graphs for call in graph.calls}
                return [*_spans(opened(profile_to=folder / "profile"), feeds, count, ids)]

            return Contender(title, sessions.bound(session, feeds), read, profile)

        progress("timing both models")
        ours = contender(OURS, rewritten, library_for(rewritten, options, progress))
        peer = contender("onnxruntime", source, None)
        contest = Contest(_described(feeds), ours, [peer], report, check)
        measured = contests.timed(contest, budget)
        progress("profiling both models")
        measured = contests.profiled(contest, measured)
    count = threads or os.cpu_count() or 1
    device = f"{cpu_name()}, {counted(count, 'thread' if threads else 'CPU')}"
    bandwidth = contests.cpu_bandwidth_gb_s(count)
    adoption = contests.adopted(_FOR_FOLDERS if given.is_dir() else _ADOPTION, options)
    return Benchmark(device, bandwidth, measured, None, adoption)


def _feeds(source: Path, inputs: Given, dims: Mapping[str, int], seed: int) -> dict[str, Array]:
    """A model with a cache gets one new token, unless its sizes are given."""
    model = load_inlined(source).model
    is_decoder = bool(caches_of(model))
    variation = Variation(axes="step" if is_decoder else "usual")
    return feeds_for(model, inputs, dims, seed, smallest=is_decoder, variation=variation)[0]


def _described(feeds: Mapping[str, Array]) -> str:
    """Inputs of one type are named once."""
    types: dict[str, str] = {}
    for name, array in feeds.items():
        types.setdefault(type_text(array), name)
    named = [f"{name} {type_}" for type_, name in types.items()][:3]
    more = f" and {len(feeds) - len(named)} more" * (len(feeds) > len(named))
    return f"One run on {', '.join(named)}{more}" if feeds else "One run"


def _weights_read(graph: ir.Graph) -> Counter[ir.Value]:
    """The fewest bytes of each. Of a node's bodies, the one that reads least counts."""
    read = Counter[ir.Value]()
    for node in graph:
        skipped = node.op_type in (*_LOOKUPS, *_FOLDED)
        for value, shape, size in filter(None, map(_folded, node.inputs[skipped:])):
            if node.op_type in _EXPERTS and len(shape) > 1:
                size = size * node.attributes.get_int("k", 1) // shape[0]
            read[value] = max(read[value], size)
        with_each_body = (read | _weights_read(body) for body in subgraphs(node))
        read = min(with_each_body, key=Counter.total, default=read)
    return read


def _folded(value: ir.Value | None) -> tuple[ir.Value, Sequence[int], int] | None:
    """The weight behind a value, its shape, and its bytes once onnxruntime has folded it."""
    to = None
    while value and (node := value.producer()) and node.op_type in _FOLDED:
        value, to = node.inputs[0], to or node.attributes.get_int("to")
    tensor = value.const_value if value and value.is_initializer() else constant_tensor(value)
    if value is None or tensor is None:
        return None
    size = tensor.nbytes
    if to and to != ir.DataType.STRING:
        size = int(tensor.size * ir.DataType(to).itemsize)
    return value, tensor.shape.numpy(), size


def _spans(session: Any, feeds: Mapping[str, Array], count: int, ids: set[str]) -> Iterator[Span]:
    run = sessions.bound(session, feeds)
    for _ in range(1 + count):
        run()
    events = msgspec.json.decode(Path(session.end_profiling()).read_bytes())
    first = next(event for event in events if event["name"] == "model_run")
    for event in events:
        is_node = event["cat"] == "Node" and event["name"].endswith("_kernel_time")
        is_warm = event["ts"] >= first["ts"] + first["dur"]
        if is_node and is_warm and (op := event["args"]["op_name"]) not in _WITH_BODIES:
            yield Span(op, event["dur"] / 1e3, op if op in ids else None)
