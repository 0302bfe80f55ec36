"""What was found in a graph, what was grafted, and why the rest was left."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Host, Location
from opgraft.ir.module import ops_of
from opgraft.ir.op import Op
from opgraft.ir.remarks import Remark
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
    launch: str = ""
    """All that its kernel computes, if that is more than this site."""


class Report(msgspec.Struct, frozen=True):
    target: str
    policy: str
    sites: list[Site]
    notes: list[str] = []
    """What holds for the graph as a whole."""
    launches: int = 0
    """The number of grafted calls. Several sites can share one."""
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
        if 0 < self.launches < fused.total():
            summary += f", in {self.launches} launch{'es' * (self.launches > 1)}"
        lines = [f"opgraft: {summary} (target {self.target}, policy {self.policy})", *self.notes]
        for group in _repeated_layers(self.sites):
            lines += ["", *_describe(group)]
        return "\n".join(lines)


def merged(reports: Iterable[Report], target: str, policy: str, notes: Iterable[str]) -> Report:
    parts = list(reports)
    sites = [site for part in parts for site in part.sites]
    unique = dict.fromkeys([*notes, *(note for part in parts for note in part.notes)])
    return Report(target, policy, sites, list(unique), sum(part.launches for part in parts))


def sites_of(module: ModuleOp, host: Host, disabled: Collection[str]) -> list[Site]:
    def site(op: Op[Any], remark: Remark) -> Site:
        schedule = None if remark.pattern in disabled else op.schedule
        return Site(
            pattern=remark.pattern,
            location=str(host.locate(remark.at) if remark.at else Location()),
            fused=schedule is not None,
            reason=remark.reason,
            schedule=schedule,
            problem=remark.problem,
            launch=_launch(op) if schedule and isinstance(op, FusedOp) else "",
        )

    return [site(op, remark) for op in ops_of(module) for remark in op.remarks or ()]


def _launch(op: FusedOp[Any]) -> str:
    counts = Counter(remark.pattern for remark in op.site_remarks())
    sites = " + ".join(f"{count} {name}".removeprefix("1 ") for name, count in counts.items())
    if extras := op.extras():
        return f"{sites}, with {extras}"
    return sites if counts.total() > 1 else ""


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
    if site.launch:
        yield f"    in one launch: {site.launch}"
    if site.schedule and site.schedule.storage:
        yield f"    weights stored as {'; '.join(dict.fromkeys(map(str, site.schedule.storage)))}"
    for variant in site.schedule.variants if site.schedule else ():
        yield f"    {f'tokens <= {variant.max_tokens}: ' if variant.max_tokens else ''}{variant}"
