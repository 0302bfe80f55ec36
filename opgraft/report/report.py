"""The report that users hold."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from opgraft.common.messages import as_json, counted, escaped
from opgraft.common.staging import write_files
from opgraft.report.figures import Graph
from opgraft.report.sites import Site, site_lines


class Report(msgspec.Struct, frozen=True, dict=True):
    target: str
    policy: str
    sites: list[Site]
    notes: list[str] = []
    """What holds for the graph as a whole."""
    launches: int = 0
    """The number of grafted calls. Several sites can share one."""
    format: Literal[1] = 1
    graphs: list[Graph] = []
    """The figures and the IR of each graph that it covers."""

    @property
    def found(self) -> Counter[str]:
        return Counter(site.pattern for site in self.sites if site.problem)

    @property
    def fused(self) -> Counter[str]:
        return Counter(site.pattern for site in self.sites if site.fused)

    @functools.cached_property
    def files(self) -> dict[Path, str]:
        """Those that it is about, which its page may not replace. No stored format holds them."""
        return {}

    def without_ir(self) -> Report:
        """For stored formats, since the IR has no stable one."""
        return replace(self, graphs=[replace(graph, ir=b"") for graph in self.graphs])

    def to_json(self) -> str:
        fields = msgspec.structs.asdict(self.without_ir())
        fields |= {"found": self.found, "fused": self.fused}
        return as_json(fields)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file and no network. With a `path` it is also written."""
        from opgraft.report.page import page_of

        page = page_of(self)
        if path is not None:
            # Through a link, as any editor would.
            place = Path(path).resolve() if Path(path).is_symlink() else Path(path)
            write_files({place: page.encode()}, self.files)
        return page

    def _repr_html_(self) -> str:
        from opgraft.report.page import framed

        return framed(self.to_html())

    def __str__(self) -> str:
        fused = self.fused
        counts = [f"{fused[name]} of {found} {name}" for name, found in sorted(self.found.items())]
        summary = f"grafted {', '.join(counts)}" if counts else "found no pattern"
        if 0 < self.launches < fused.total():
            summary += f", in {counted(self.launches, 'launch')}"
        head = f"opgraft: {summary} (target {self.target}, policy {self.policy})"
        notes = (line for note in self.notes for line in note.splitlines())
        return "\n".join(map(escaped, [head, *notes, *site_lines(self.sites)]))


def merged(reports: Iterable[Report], target: str, policy: str, notes: Iterable[str]) -> Report:
    parts, sites, graphs = list(reports), list[Site](), list[Graph]()
    for part in parts:
        graphs += [graph.shifted(len(sites)) for graph in part.graphs]
        sites += part.sites
    unique = dict.fromkeys([*notes, *(note for part in parts for note in part.notes)])
    launches = sum(part.launches for part in parts)
    report = Report(target, policy, sites, list(unique), launches, graphs=graphs)
    report.files.update(file for part in parts for file in part.files.items())
    return report
