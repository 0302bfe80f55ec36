"""Pairs each grafted node with the nodes that it replaced.

A rewrite keeps the names of values, which is how the two files are lined up.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from opgraft.hosts.onnx.nodes import kind_of, subgraphs
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.verify.compare import distance
from opgraft.verify.onnx.excerpts import Excerpt, reads_of, values_in
from opgraft.verify.onnx.interpreter import Interpreter, Values
from opgraft.verify.regions import region_of

STANDARD = {"RMSNormalization": "rms_norm", "RotaryEmbedding": "rope"}


@dataclass(frozen=True)
class SitePair:
    node: ir.Node
    original: Excerpt
    rewritten: Excerpt

    def references(self, inputs: list[Any]) -> list[tuple[Any, Any, Any]]:
        """For each result: the original's, the same in float64, and the rewrite's in float64."""
        original = self.original.run(inputs)
        meaning = self.rewritten.run(inputs, in_float64=True)
        # A kernel takes an activation's rounded constants for those that they stand for.
        readings = [
            self.original.run(inputs, in_float64=True, meant_constants=meant)
            for meant in (False, True)[: 1 + any(a.dtype.itemsize == 2 for a in inputs)]
        ]
        return [
            (theirs, min(exact, key=partial(distance, meant)), meant)
            for theirs, meant, *exact in zip(original, meaning, *readings, strict=True)
        ]


Visit = Callable[[SitePair, Values], object]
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

    def visit(self, sizes: set[str], visit: Visit) -> None:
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

        def at_hand(name: str) -> bool:
            shared = name in new and (name in old or new[name].is_graph_input())
            return shared and not new[name].is_initializer() and not _is_constant(new[name])

        for node in graph:
            twin = old[name].producer() if (name := str(node.outputs[0].name)) in old else None
            if twin is not None and kind_of(twin) == kind_of(node):
                for inner, other in zip(subgraphs(twin), subgraphs(node), strict=False):
                    yield from self._sites([*originals, inner], [*rewrittens, other], sizes)
            elif self._is_site(node) and (results := _results(node, old_reads)):
                region = region_of(
                    results, old_reads, new_reads, orders[0], at_hand, sizes.__contains__
                )
                computed = (
                    sorted(names, key=order.__getitem__)
                    for names, order in zip(region[1:], orders, strict=True)
                )
                sides = zip(self._models, (old, new), computed, strict=True)
                parts = (Excerpt.of(*side, region.inputs, results) for side in sides)
                sites.append(SitePair(node, *parts))
        yield graph, sites


def _is_grafted(node: ir.Node) -> bool:
    return node.domain == DOMAIN or kind_of(node) in STANDARD


def _is_constant(value: ir.Value) -> bool:
    return kind_of(value.producer()) == "Constant"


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
