"""Checks each grafted node on the inputs that it received, against the nodes that it replaced.

A rewrite keeps the names of values, which is how the two files are lined up.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx.nodes import attribute, kind_of, locate, subgraphs
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature
from opgraft.verify.compare import Tolerance, distance, is_float, site_fault, site_tolerance
from opgraft.verify.onnx.feeds import as_npz
from opgraft.verify.onnx.interpreter import Interpreter, RunFailed, Values
from opgraft.verify.onnx.references import on_integers
from opgraft.verify.onnx.submodels import Submodel, reads_of, values_in
from opgraft.verify.regions import region_of
from opgraft.verify.verdict import Reproducer, WrongSite

STANDARD = {"RMSNormalization": "rms_norm", "RotaryEmbedding": "rope"}
_SUBTLE = 0.05
_NEAR_TIE = 2.0**-12
"""In steps. fp32 can move a code below 256 by that much, through a norm and a division."""


@dataclass(frozen=True)
class SitePair:
    node: ir.Node
    original: Submodel
    rewritten: Submodel

    def references(self, inputs: list[Any]) -> list[tuple[Any, Any, Any]]:
        """For each result: the original's, the same in float64, and the rewrite's in float64."""
        original = self.original.run(inputs)
        wide: dict[str, Any] = {"in_float64": True}
        if self.original.interpreter.integer_products:
            wide["integer_products"] = on_integers(0)
            original = self._at_ties(inputs, original)
        ours_fp64 = self.rewritten.run(inputs, **wide)
        # A kernel takes an activation's rounded constants for those that they stand for.
        readings = [
            self.original.run(inputs, exact_constants=unrounded, **wide)
            for unrounded in (False, True)[: 1 + any(a.dtype.itemsize == 2 for a in inputs)]
        ]
        return [
            (theirs, min(exact, key=partial(distance, wide)), wide)
            for theirs, wide, *exact in zip(original, ours_fp64, *readings, strict=True)
        ]

    def _at_ties(self, inputs: list[Any], results: list[Any]) -> list[Any]:
        """Each element as far out as it gets if activations next to a tie round the other way."""
        runs = (
            self.original.run(inputs, in_float64=True, integer_products=on_integers(n))
            for n in (0, -_NEAR_TIE, _NEAR_TIE)
        )
        return [
            own + (np.abs(low - exact) + np.abs(high - exact)).astype(own.dtype)
            for own, exact, low, high in zip(results, *runs, strict=True)
        ]


SiteVisitor = Callable[[SitePair, Values], object]
"""The values hold the site's inputs, and those of its node that are computed."""


class SitePairs:
    def __init__(
        self,
        original: Interpreter,
        rewritten: Interpreter,
        is_rewrite: bool,
        done: Collection[ir.Node],
    ) -> None:
        """Standard ops are sites only if it is known that a rewrite put them there."""
        self._models, self._is_rewrite, self._done = (original, rewritten), is_rewrite, done

    def visit(self, sizes: set[str], visit: SiteVisitor) -> None:
        """Runs the rewritten model. `sizes` names the values of the original that are no floats."""
        original, rewritten = self._models
        pending = dict(self._sites([original.model.graph], [rewritten.model.graph], sizes))
        sites = [site for part in pending.values() for site in part]
        kept = {v for s in sites for v in (*s.rewritten.inputs, s.node.inputs[0]) if v is not None}

        def on_graph(graph: ir.Graph, values: Values) -> None:
            for site in pending.pop(graph, ()):
                visit(site, values)

        if sites:
            rewritten.but(on_graph=on_graph, kept=kept).outputs()

    def _is_site(self, node: ir.Node) -> bool:
        is_ours = _is_grafted(node) if self._is_rewrite else node.domain == DOMAIN
        return is_ours and node not in self._done

    def _sites(
        self, originals: list[ir.Graph], rewrittens: list[ir.Graph], sizes: set[str]
    ) -> Iterator[tuple[ir.Graph, list[SitePair]]]:
        """For the last of each list of nested graphs, and the graphs inside it."""
        old, new = values_in(originals), values_in(rewrittens)
        old_reads, new_reads = reads_of(old), reads_of(new)
        orders = [{name: index for index, name in enumerate(own)} for own in (old_reads, new_reads)]
        graph, sites = rewrittens[-1], []

        def available(name: str) -> bool:
            if name not in new or not (name in old or new[name].is_graph_input()):
                return False
            return not new[name].is_initializer() and kind_of(new[name].producer()) != "Constant"

        for node in graph:
            before = old[name].producer() if (name := str(node.outputs[0].name)) in old else None
            if before is not None and kind_of(before) == kind_of(node):
                for inner, other in zip(subgraphs(before), subgraphs(node), strict=False):
                    yield from self._sites([*originals, inner], [*rewrittens, other], sizes)
            elif self._is_site(node) and (results := _results(node, old_reads)):
                region = region_of(
                    results, old_reads, new_reads, orders[0], available, sizes.__contains__
                )
                computed = (
                    sorted(names, key=order.__getitem__)
                    for names, order in zip(region[1:], orders, strict=True)
                )
                sides = zip(self._models, (old, new), computed, strict=True)
                parts = (Submodel.of(*side, region.inputs, results) for side in sides)
                sites.append(SitePair(node, *parts))
        yield graph, sites


def _is_grafted(node: ir.Node) -> bool:
    return node.domain == DOMAIN or kind_of(node) in STANDARD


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


class SiteChecks:
    def __init__(self) -> None:
        self.checked: set[ir.Node] = set()
        self.done: set[ir.Node] = set()
        """Those that need no other check."""
        self._inconclusive: dict[ir.Node, str] = {}
        self.wrong: WrongSite | None = None
        self.is_subtle = False
        """Whether the wrong site is nearly right, which rules out a mere clash of names."""

    def visit(self, site: SitePair, values: Values) -> None:
        if not self.wrong:
            self._check(site, [values[value].array for value in site.rewritten.inputs])

    @property
    def inconclusive(self) -> list[str]:
        """A cause for each site that has run, and could not have shown a fault."""
        return [cause for node, cause in self._inconclusive.items() if node not in self.checked]

    def _check(self, site: SitePair, inputs: list[Any]) -> None:
        pattern, tolerance = _pattern_and_tolerance(site, inputs)
        results = site.original.results

        def fail(result: ir.Value, fault: str) -> None:
            place = locate(result.producer(), str(result.name))
            modules = (locate(node, "").module for node in site.original.nodes if _is_costly(node))
            others = [
                module for module in dict.fromkeys(modules) if module not in ("", place.module)
            ]
            reproduce = partial(_reproducer, site, inputs)
            self.wrong = WrongSite(f"{pattern} at {place}", others, fault, reproduce)

        copies = [np.copy(array) for array in inputs]
        try:
            references = site.references(inputs)
            ours = site.rewritten.run(copies)
        except RunFailed as error:
            return fail(results[0], str(error))
        if any(a.tobytes() != b.tobytes() for a, b in zip(inputs, copies, strict=True)):
            self.is_subtle = True
            return fail(results[0], "it wrote to one of its operands")
        for result, mine, (theirs, truth, wide) in zip(results, ours, references, strict=True):
            fault = site_fault(pattern, mine, theirs, truth, wide, tolerance)
            if fault:
                self.is_subtle = distance(mine, theirs) < _SUBTLE
                return fail(result, fault)
        if all(np.isfinite(truth).any() for _, truth, _ in references):
            self.checked.add(site.node)
            self.done.add(site.node)
        else:
            place = locate(results[0].producer(), str(results[0].name))
            self._inconclusive[site.node] = f"The {pattern} at {place} never gave a finite element."
        return None


def _is_costly(node: ir.Node) -> bool:
    """Whether it stands for a layer of its own."""
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Conv", "Reduce", "Norm"))


def _pattern_and_tolerance(site: SitePair, inputs: list[Any]) -> tuple[str, Tolerance]:
    if site.node.domain != DOMAIN:
        return STANDARD[kind_of(site.node)], site_tolerance(1, on_matrix_units=False)
    signature = Signature.parse(attribute(site.node, ATTRIBUTE))
    terms = signature.op().terms
    if not isinstance(terms, int):
        terms = max(max(array.shape, default=1) for array in inputs if is_float(array))
    kernels = site.rewritten.interpreter.nodes.kernels
    splits = bool(kernels and kernels.splits_weight(site.node))
    return signature.op().site_pattern(), site_tolerance(terms, on_matrix_units=splits)


def _reproducer(site: SitePair, inputs: list[Any], folder: Path) -> Reproducer:
    names = (str(value.name) for value in site.rewritten.inputs)
    paths = [folder / name for name in ("original.onnx", "rewritten.onnx", "inputs.npz")]
    feeds = dict(zip(names, inputs, strict=True))
    models = (part.as_model(feeds).SerializeToString() for part in (site.original, site.rewritten))
    command = shlex.join(["opgraft", "verify", *map(str, paths[:2]), "--inputs", str(paths[2])])
    return Reproducer(dict(zip(paths, [*models, as_npz(feeds)], strict=True)), command)
