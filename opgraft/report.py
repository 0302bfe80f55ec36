"""What was found in a graph, what was grafted, and why the rest was left."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Host, Location
from opgraft.ir.module import ops_of
from opgraft.ir.schedule import Schedule

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Site(msgspec.Struct, frozen=True):
    pattern: str
    location: str
    """The module path and the source line: `layers.0.mlp.up_proj (modeling_llama.py:184)`."""
    fused: bool
    reason: str
    schedule: Schedule | None
    problem: str | None
    """Its operands. None for a near miss, which is listed but not counted as found."""


class Report(msgspec.Struct, frozen=True):
    target: str
    policy: str
    sites: list[Site]
    notes: list[str] = []
    """What holds for the graph as a whole."""
    format: Literal[1] = 1

    @property
    def found(self) -> Counter[str]:
        return Counter(site.pattern for site in self.sites if site.problem)

    @property
    def fused(self) -> Counter[str]:
        return Counter(site.pattern for site in self.sites if site.fused)

    def to_json(self) -> str:
        fields = {**msgspec.structs.asdict(self), "found": self.found, "fused": self.fused}
        return msgspec.json.format(msgspec.json.encode(fields).decode())

    def __str__(self) -> str:
        fused = self.fused
        counts = [f"{fused[name]} of {found} {name}" for name, found in sorted(self.found.items())]
        summary = f"grafted {', '.join(counts)}" if counts else "found no pattern"
        lines = [f"opgraft: {summary} (target {self.target}, policy {self.policy})", *self.notes]
        for group in _repeated_layers(self.sites):
            lines += ["", *_describe(group)]
        return "\n".join(lines)


def sites_of(module: ModuleOp, host: Host) -> list[Site]:
    return [
        Site(
            pattern=op.remark.pattern,
            location=str(host.locate(op.remark.at) if op.remark.at else Location()),
            fused=op.schedule is not None,
            reason=op.remark.reason,
            schedule=op.schedule,
            problem=op.describe() if isinstance(op, FusedOp) else None,
        )
        for op in ops_of(module)
        if op.remark
    ]


def _repeated_layers(sites: Sequence[Site]) -> list[list[Site]]:
    """Groups sites that differ only in the numbers in their module paths."""
    groups = defaultdict(list)
    for site in sites:
        groups[repr(msgspec.structs.replace(site, location=_any_layer(site)))].append(site)
    return list(groups.values())


def _any_layer(site: Site) -> str:
    path, space, source = site.location.partition(" ")
    return _LAYER_NUMBER.sub("*", path) + space + source


def _describe(group: Sequence[Site]) -> Iterator[str]:
    site = group[0]
    verdict = "grafted" if site.fused else "left" if site.problem else "near miss"
    several = len({member.location for member in group}) > 1
    yield f"{len(group)} x {site.pattern} at {_any_layer(site) if several else site.location}"
    if site.problem:
        yield f"    {site.problem}"
    yield f"    {verdict}: {site.reason}"
    for variant in site.schedule.variants if site.schedule else ():
        yield f"    {f'tokens <= {variant.max_tokens}: ' if variant.max_tokens else ''}{variant}"
