"""The lines of a graph's IR, marked by the calls that they belong to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from opgraft.ir import core
from opgraft.report.figures import Graph, Listing
from opgraft.report.sites import Site

_NOTES = re.compile(r" (?:host \[\[|remarks \[\{|schedule \{)")


class Line(NamedTuple):
    verdict: str
    """That of the call that it belongs to, if any."""
    op: str
    notes: str

    @property
    def is_input(self) -> bool:
        return self.op.partition(" = ")[2].startswith(f"{core.Input.name} ")


class GraphIr:
    def __init__(self, graph: Graph, sites: Sequence[Site]) -> None:
        self._listing = listing = Listing.unpacked(graph.ir)
        grafted = (any(sites[index].fused for index in call.sites) for call in graph.calls)
        verdicts = ["grafted" if is_grafted else "left" for is_grafted in grafted]
        pairs = zip(listing.replaced, verdicts, strict=True)
        self.before = _marked(listing.before, {n: verdict for ns, verdict in pairs for n in ns})
        self.after = _marked(listing.after, dict(zip(listing.calls, verdicts, strict=True)))

    def replaced_by(self, call: int) -> list[Line]:
        return [self.before[line] for line in self._listing.replaced[call]]

    def line_of(self, call: int) -> Line:
        return self.after[self._listing.calls[call]]


def _marked(lines: Sequence[str], verdicts: dict[int, str]) -> list[Line]:
    def line(index: int, text: str) -> Line:
        end = notes.start() if (notes := _NOTES.search(text)) else len(text)
        return Line(verdicts.get(index, ""), text[:end], text[end:])

    return [line(*pair) for pair in enumerate(lines)]
