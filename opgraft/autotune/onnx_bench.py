"""Runs one site of an ONNX model on its own in onnxruntime, on the inputs that it received."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from opgraft.autotune.search import CannotTune
from opgraft.autotune.sites import Bench, Reference, Timer, clock_timer
from opgraft.hosts.onnx.nodes import attribute
from opgraft.hosts.onnx.saving import MOST_EMBEDDED_BYTES
from opgraft.hosts.onnx.signature import ATTRIBUTE
from opgraft.ir.schedule import Schedule, Variant
from opgraft.runtime.onnxruntime.library import linked
from opgraft.runtime.onnxruntime.op_table import entry_with
from opgraft.targets.detect_cpu import cpu_features, cpu_name
from opgraft.verify.compare import Array, is_float
from opgraft.verify.onnx import sessions
from opgraft.verify.onnx.excerpts import Excerpt
from opgraft.verify.onnx.interpreter import RunFailed
from opgraft.verify.onnx.site_pairs import SitePair


@contextlib.contextmanager
def bench_for(site: SitePair, inputs: list[Any], ruled: Schedule, copies: int) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        try:
            yield _Bench(site, inputs, ruled, copies, Path(folder))
        except RunFailed as error:
            raise CannotTune(str(error)) from None


class _Bench:
    """Its models hold `copies` of the site side by side, each with weights of its own."""

    def __init__(
        self, site: SitePair, inputs: list[Any], ruled: Schedule, copies: int, folder: Path
    ) -> None:
        self._node, self._ruled, self._copies = site.node, ruled, copies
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
        schedule = replace(self._ruled, variants=(variant,))
        entry = entry_with(attribute(self._node, ATTRIBUTE), schedule)
        return linked({self._node.op_type: entry}, cpu_features())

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


def _save_copies(excerpt: Excerpt, feeds: dict[str, Any], copies: int, path: Path) -> None:
    weights = (v.const_value for node in excerpt.nodes for v in node.inputs if v is not None)
    if sum(weight.nbytes for weight in weights if weight is not None) > MOST_EMBEDDED_BYTES:
        raise CannotTune("its weights are above 1.75 GiB, which is the most that one site may have")
    model = excerpt.as_model(feeds)
    one = onnx.GraphProto()
    one.CopyFrom(model.graph)
    model.graph.Clear()
    for copy in range(copies):
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(one, _prefix(copy)))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
