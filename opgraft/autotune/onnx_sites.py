"""Finds the sites of an ONNX file, and times each alone on the inputs that it received."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from opgraft.autotune.run import run
from opgraft.autotune.search import CannotTune
from opgraft.autotune.sites import Bench, Reference, Site, Timer, clock_timer
from opgraft.autotune.summary import TuningReport
from opgraft.hosts.onnx.nodes import attribute, locate
from opgraft.hosts.onnx.saving import MOST_EMBEDDED_BYTES
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature
from opgraft.integrations.onnxruntime.rewrite import save_grafted
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering.planners import plan_by_rule
from opgraft.pipeline.options import Options
from opgraft.runtime.onnxruntime.library import KernelSet, cpu_target, linked
from opgraft.runtime.onnxruntime.op_table import entry_with, stored_problem
from opgraft.targets.detect_cpu import cpu_features, cpu_name
from opgraft.targets.schema import CpuTarget
from opgraft.verify.compare import Array, is_float
from opgraft.verify.onnx import sessions
from opgraft.verify.onnx.feeds import Given
from opgraft.verify.onnx.files import Pair
from opgraft.verify.onnx.interpreter import RunFailed, Values
from opgraft.verify.onnx.sites import SitePair
from opgraft.verify.onnx.submodels import Submodel


def tune(
    source: Path,
    inputs: Given,
    dims: Mapping[str, int],
    options: Options,
    output: str | os.PathLike[str],
    budget: float,
) -> TuningReport:
    """A dynamic batch or token axis with no size gets a size of 1."""
    target, synthetic = cpu_target(options.target), dict[str, str]()
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:

        def find_sites(chosen: Options) -> list[Site]:
            rewritten = Path(folder) / "rewritten.onnx"
            save_grafted(source, rewritten, chosen, every_legal_op=True)
            pair = Pair(source, rewritten, inputs, dims, seed=0, is_rewrite=True, smallest=True)
            synthetic.update(pair.synthetic)
            return _sites_of(pair, target)

        report = run(find_sites, options, output, budget)
    if synthetic:
        first = " is ".join(next(iter(synthetic.items())))
        report.notes.append(f"Entries are for exactly the sizes that were timed: {first}.")
    return report


def _sites_of(pair: Pair, target: CpuTarget) -> list[Site]:
    sites, parsed = [], functools.cache(Signature.parse)
    is_here = cpu_features().issuperset(target.detect)

    def add(site: SitePair, values: Values) -> None:
        if site.node.domain != DOMAIN or (x := site.node.inputs[0]) is None or x not in values:
            return
        signature = parsed(attribute(site.node, ATTRIBUTE))
        op, shape = signature.op(), values[x].array.shape
        tokens = math.prod(shape) // max(shape[op.channel_axis], 1)
        problem, result = stored_problem(op, target), site.original.results[0]
        untuned = plan_by_rule(op.pattern(), problem, target)
        location = str(locate(result.producer(), str(result.name)))
        inputs = [values[value].array for value in site.rewritten.inputs]
        bench = functools.partial(_bench_for, site, inputs, untuned.schedule)
        if tokens:
            sites.append(Site(op, problem, untuned, tokens, target, is_here, location, bench))

    pair.visit_sites(add)
    return sites


@contextlib.contextmanager
def _bench_for(
    site: SitePair, inputs: list[Any], untuned: Schedule, copies: int
) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        try:
            yield _Bench(site, inputs, untuned, copies, Path(folder))
        except RunFailed as error:
            raise CannotTune(str(error)) from None


class _Bench:
    """Its models hold `copies` of the site side by side, each with weights of its own."""

    def __init__(
        self, site: SitePair, inputs: list[Any], untuned: Schedule, copies: int, folder: Path
    ) -> None:
        self._node, self._untuned, self._copies = site.node, untuned, copies
        self.builders = os.cpu_count() or 1
        self.device = f"{cpu_name()}, {self.builders} cores"
        self.references: Sequence[Reference] = [
            Reference(original, exact) for original, exact, _ in site.references(inputs)
        ]
        feeds = dict(zip((str(v.name) for v in site.rewritten.inputs), inputs, strict=True))
        self._original, self._rewritten = folder / "original.onnx", folder / "rewritten.onnx"
        _save_copies(site.original, feeds, copies, self._original)
        _save_copies(site.rewritten, feeds, copies, self._rewritten)
        self._checked = {_prefix(n) + k: array for n in range(copies) for k, array in feeds.items()}
        # Other values, so that no buffer which timing has left holds the right answer.
        self._timed = {name: -a if is_float(a) else a for name, a in self._checked.items()}
        self._session = functools.lru_cache(maxsize=1)(self._open)

    def build(self, variant: Variant) -> Path:
        schedule = replace(self._untuned, variants=(variant,))
        entry = entry_with(attribute(self._node, ATTRIBUTE), schedule)
        return linked([KernelSet({self._node.op_type: entry}, cpu_features())])

    def results(self, variant: Variant) -> Sequence[Array]:
        outputs = sessions.run(self._session(self.build(variant)), self._checked)
        arrays = [np.copy(output) for output in outputs[: len(self.references)]]
        for output in outputs:
            if output.flags.writeable:
                output.fill(np.nan)
        return arrays

    def timer(self, variant: Variant) -> Timer:
        return self._timer(self._session(self.build(variant)))

    def host_timer(self, variant: Variant | None) -> Timer | None:
        if variant:
            return self.timer(variant)
        try:
            return self._timer(sessions.open_session(self._original, None, takes_turns=True))
        except sessions.ERRORS:
            return None  # On a CPU it has no bf16 arithmetic.

    def _open(self, library: Path) -> Any:
        return sessions.open_session(self._rewritten, library, takes_turns=True)

    def _timer(self, session: Any) -> Timer:
        return clock_timer(functools.partial(sessions.run, session, self._timed), self._copies)


def _prefix(copy: int) -> str:
    return f"{copy}/"


def _save_copies(submodel: Submodel, feeds: dict[str, Any], copies: int, path: Path) -> None:
    weights = (v.const_value for node in submodel.nodes for v in node.inputs if v is not None)
    if sum(weight.nbytes for weight in weights if weight is not None) > MOST_EMBEDDED_BYTES:
        raise CannotTune("its weights are above 1.75 GiB, which is the most that one site may have")
    model = submodel.as_model(feeds)
    one = onnx.GraphProto()
    one.CopyFrom(model.graph)
    model.graph.Clear()
    for copy in range(copies):
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(one, _prefix(copy)))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
