"""Checks each grafted node on the inputs that it received, against the nodes that it replaced."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from opgraft.equivalence.compare import Tolerance, distance, is_float, site_tolerance
from opgraft.equivalence.errors import WrongSite
from opgraft.equivalence.experts import site_fault
from opgraft.equivalence.regions import region_of
from opgraft.hosts.onnx.locations import locate
from opgraft.hosts.onnx.nodes import (
    attribute,
    kind_of,
    subgraphs,
)
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature
from opgraft.runtime.onnx.verify.excerpts import Excerpt, reads_of, values_in
from opgraft.runtime.onnx.verify.feeds import write_npz
from opgraft.runtime.onnx.verify.interpreter import Interpreter, RunFailed, Values

_STANDARD = {"RMSNormalization": "rms_norm", "RotaryEmbedding": "rope"}
_SUBTLE = 0.05


@dataclass(frozen=True)
class _Site:
    node: ir.Node
    original: Excerpt
    rewritten: Excerpt


class SiteChecks:
    """A rewrite keeps the names of values, which is how the two files are lined up."""

    def __init__(self, original: Interpreter, rewritten: Interpreter, is_rewrite: bool) -> None:
        """Standard ops are sites only if it is known that a rewrite put them there."""
        self._models, self._is_rewrite = (original, rewritten), is_rewrite
        self._pending: dict[ir.Graph, list[_Site]] = {}
        self.checked = 0
        self.wrong: WrongSite | None = None
        self.is_subtle = False
        """Whether the wrong site is nearly right, which rules out a mere clash of names."""

    def run(self, sizes: set[str]) -> None:
        """`sizes` names the values of the original that are no floats."""
        original, rewritten = self._models
        self._pending = dict(self._sites([original.model.graph], [rewritten.model.graph], sizes))
        kept = {v for part in self._pending.values() for s in part for v in s.rewritten.inputs}
        if any(self._pending.values()):
            rewritten.but(on_graph=self._check_all, kept=kept).outputs()

    def _check_all(self, graph: ir.Graph, values: Values) -> None:
        for site in self._pending.pop(graph, ()):
            if not self.wrong:
                self._check(site, [values[value].array for value in site.rewritten.inputs])
                self.checked += 1

    def _check(self, site: _Site, inputs: list[Any]) -> None:
        pattern, tolerance = _pattern_and_tolerance(site, inputs)
        results = site.original.results

        def fail(result: ir.Value, fault: str) -> None:
            place = locate(result.producer(), str(result.name))
            modules = (locate(node, "").module for node in site.original.nodes if _is_costly(node))
            others = [
                module for module in dict.fromkeys(modules) if module not in ("", place.module)
            ]
            write = partial(_write_reproducer, site, inputs)
            self.wrong = WrongSite(f"{pattern} at {place}", others, fault, write)

        copies = [np.copy(array) for array in inputs]
        try:
            original = site.original.run(inputs)
            meaning = site.rewritten.run(inputs, in_float64=True)
            # A kernel takes an activation's rounded constants for those that they stand for.
            readings = [
                site.original.run(inputs, in_float64=True, meant_constants=meant)
                for meant in (False, True)[: 1 + any(a.dtype.itemsize == 2 for a in inputs)]
            ]
            ours = site.rewritten.run(copies)
        except RunFailed as error:
            return fail(results[0], str(error))
        if any(a.tobytes() != b.tobytes() for a, b in zip(inputs, copies, strict=True)):
            self.is_subtle = True
            return fail(results[0], "it wrote to one of its operands")
        for result, mine, theirs, meant, *exact in zip(
            results, ours, original, meaning, *readings, strict=True
        ):
            truth = min(exact, key=partial(distance, meant))
            fault = site_fault(pattern, mine, theirs, truth, meant, tolerance)
            if fault:
                self.is_subtle = distance(mine, theirs) < _SUBTLE
                return fail(result, fault)
        return None

    def _is_site(self, node: ir.Node) -> bool:
        return _is_grafted(node) if self._is_rewrite else node.domain == DOMAIN

    def _sites(
        self, originals: list[ir.Graph], rewrittens: list[ir.Graph], sizes: set[str]
    ) -> Iterator[tuple[ir.Graph, list[_Site]]]:
        """For the last of each list of nested graphs, and the graphs inside it."""
        old, new = values_in(originals), values_in(rewrittens)
        old_reads, new_reads = reads_of(old), reads_of(new)
        graph, sites = rewrittens[-1], []

        def at_hand(name: str) -> bool:
            shared = name in new and (name in old or new[name].is_graph_input())
            return shared and not new[name].is_initializer() and not _is_constant(new[name])

        for node in graph:
            twin = old[name].producer() if (name := str(node.outputs[0].name)) in old else None
            if twin is not None and kind_of(twin) == kind_of(node):
                for inner, other in zip(subgraphs(twin), subgraphs(node), strict=False):
                    yield from self._sites([*originals, inner], [*rewrittens, other], sizes)
            elif self._is_site(node) and (results := _results(node, old_reads)):
                region = region_of(results, old_reads, new_reads, at_hand, sizes.__contains__)
                sides = zip(self._models, (old, new), region[1:], strict=True)
                parts = (Excerpt.of(*side, region.inputs, results) for side in sides)
                sites.append(_Site(node, *parts))
        yield graph, sites


def _is_grafted(node: ir.Node) -> bool:
    return node.domain == DOMAIN or kind_of(node) in _STANDARD


def _is_constant(value: ir.Value) -> bool:
    return kind_of(value.producer()) == "Constant"


def _is_costly(node: ir.Node) -> bool:
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Conv", "Reduce", "Norm"))


def _results(node: ir.Node, known: dict[str, list[str]]) -> list[str]:
    """The first values after it that the original has too."""
    found = []
    for value in node.outputs:
        if value.name in known:
            found.append(value.name)
            continue
        for reader in value.consumers():
            if not _is_grafted(reader) and kind_of(reader) != "Shape":
                found += _results(reader, known)
    return list(dict.fromkeys(found))


def _pattern_and_tolerance(site: _Site, inputs: list[Any]) -> tuple[str, Tolerance]:
    if site.node.domain != DOMAIN:
        return _STANDARD[kind_of(site.node)], site_tolerance(1, on_matrix_units=False)
    signature = Signature.parse(attribute(site.node, ATTRIBUTE))
    terms = signature.op().terms
    if not isinstance(terms, int):
        terms = max(max(array.shape, default=1) for array in inputs if is_float(array))
    return signature.pattern, site_tolerance(terms, on_matrix_units=False)


def _write_reproducer(site: _Site, inputs: list[Any], folder: Path) -> str:
    names = (str(value.name) for value in site.rewritten.inputs)
    files = [folder / name for name in ("original.onnx", "rewritten.onnx", "inputs.npz")]
    feeds = dict(zip(names, inputs, strict=True))
    for excerpt, file in zip((site.original, site.rewritten), files, strict=False):
        onnx.save(excerpt.as_model(feeds), file)
    write_npz(files[2], feeds)
    return shlex.join(["opgraft", "verify", *map(str, files[:2]), "--inputs", str(files[2])])
