"""The report that users hold."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from opgraft.common.messages import as_json
from opgraft.common.staging import write_files
from opgraft.report import text
from opgraft.report.figures import Graph
from opgraft.report.sites import Site


class Report(msgspec.Struct, frozen=True, dict=True):
    """What was grafted in a model, what was left, and why. Printed, it fits one screen."""

    target: str
    """The name of the device that it was planned for."""
    policy: str
    """`profitable` or `always`."""
    sites: list[Site]
    """Each place where a pattern was found, and each near miss."""
    notes: list[str] = []
    """What holds for the graph as a whole."""
    launches: int = 0
    """The number of grafted calls. Several sites can share one."""
    format: Literal[1] = 1
    graphs: list[Graph] = []
    """The figures and the IR of each graph that it covers."""

    @property
    def found(self) -> Counter[str]:
        """How many sites of each pattern were recognised."""
        return Counter(site.pattern for site in self.sites if site.problem)

    @property
    def fused(self) -> Counter[str]:
        """How many of each were grafted."""
        return Counter(site.pattern for site in self.sites if site.fused)

    @functools.cached_property
    def files(self) -> dict[Path, str]:
        """Those that it is about, which its page may not replace. No stored format holds them."""
        return {}

    def without_ir(self) -> Report:
        """For stored formats, since the IR has no stable one."""
        return replace(self, graphs=[replace(graph, ir=b"") for graph in self.graphs])

    def to_text(self, *, sites: bool = False, kernels: bool = False) -> str:
        """What `print` shows. `sites` lists every site, and `kernels` adds their parameters."""
        return text.listing(self, kernels) if sites or kernels else text.summary(self)

    def to_json(self) -> str:
        """All members, but not the IR."""
        fields = msgspec.structs.asdict(self.without_ir())
        fields |= {"found": self.found, "fused": self.fused}
        return as_json(fields)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file and no network. With a `path` it is also written."""
        from opgraft.report.page import page_of

        return written(page_of(self), path, self.files)

    def _repr_html_(self) -> str:
        from opgraft.report.page import framed

        return framed(self.to_html())

    def __str__(self) -> str:
        return self.to_text()


def written(page: str, path: str | os.PathLike[str] | None, inputs: Mapping[Path, str]) -> str:
    if path is not None:
        # Through a link, as any editor would.
        place = Path(path).resolve() if Path(path).is_symlink() else Path(path)
        write_files({place: page.encode()}, inputs)
    return page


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
