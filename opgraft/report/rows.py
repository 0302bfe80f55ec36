"""A report as a table, with a row for each call or near miss. Alike layers share one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgraft.lowering.roofline import Roofline
from opgraft.report.figures import Call, Graph, Roof, Traffic
from opgraft.report.sites import (
    Site,
    added_up,
    any_layer,
    braced,
    folded,
    grouping_key,
    ranges,
    stack_of,
)


class Member(NamedTuple):
    sites: list[Site]
    call: Call | None = None
    """None for a near miss, and where the figures are missing."""
    roof: Roof | None = None
    graph: int = 0
    position: int = 0
    """Of the call, in its graph."""

    @property
    def lead(self) -> Site:
        """The site that speaks for all: one of the call's own pattern."""
        own = (site for site in self.sites if self.call and site.pattern == self.call.pattern)
        return next(own, self.sites[0])


@dataclass(frozen=True)
class Row:
    members: list[Member]

    @property
    def first(self) -> Member:
        return self.members[0]

    @property
    def call(self) -> Call | None:
        return self.first.call

    @property
    def title(self) -> str:
        return added_up(site.pattern for site in self.first.sites)

    @property
    def extras(self) -> str:
        """What else its kernel computes."""
        return self.first.lead.launch.partition(", with ")[2]

    @property
    def graphs(self) -> str:
        return ranges(member.graph + 1 for member in self.members)

    @property
    def locations(self) -> list[str]:
        """For each site of a member, those of all members."""
        columns = zip(*(member.sites for member in self.members), strict=True)
        return [folded([site.location for site in column]) for column in columns]

    @property
    def place(self) -> str:
        """The module paths, with what they share written once: `mlp.{gate, up}`."""
        pairs = zip(self.first.sites, self.locations, strict=True)
        near = (text for site, text in pairs if _stack(site) == _stack(self.first.lead))
        return braced(location.partition(" (")[0] for location in near)

    @property
    def before(self) -> Traffic:
        return Traffic.total(member.call.before for member in self.members if member.call)

    @property
    def after(self) -> Traffic:
        return Traffic.total(member.call.after for member in self.members if member.call)

    @property
    def weights(self) -> int:
        return sum(member.call.work.weights for member in self.members if member.call)

    @property
    def saved_us(self) -> float:
        return sum(member.call.saved_us for member in self.members if member.call)

    @property
    def takes_steps(self) -> bool:
        """Whether its grafted call launches more than one kernel."""
        return self.first.lead.fused and self.after.launches > len(self.members)

    @property
    def floor(self) -> Roofline | None:
        """Of one member."""
        return self.first.roof.floor(self.call.work) if self.call and self.first.roof else None

    @property
    def floor_us(self) -> float | None:
        return floor.least_us * len(self.members) if (floor := self.floor) else None


def places_of(rows: Iterable[Row]) -> str:
    """Shorter than their `place`: without what is merged into their layers."""
    paths = defaultdict(list)
    for member in (member for row in rows for member in row.members):
        for site in (site for site in member.sites if site.pattern == member.lead.pattern):
            path = site.location.partition(" (")[0]
            paths[any_layer(path)].append(path)
    return braced(map(folded, paths.values())) if paths else ""


class Section(NamedTuple):
    stack: str | None
    """`model.layers.[0-29]`, or None for what lies in no list of layers."""
    layers: int
    rows: list[Row]


def rows_of(sites: Sequence[Site], graphs: Sequence[Graph]) -> list[Row]:
    members = {index: Member([site]) for index, site in enumerate(sites)}
    for number, graph in enumerate(graphs):
        for index, call in enumerate(graph.calls):
            own = _in_fixed_order([members.pop(site).sites[0] for site in call.sites])
            members[call.sites[0]] = Member(own, call, graph.roof, number, index)
    groups = defaultdict(list)
    for _, member in sorted(members.items()):
        # Not `before`: the first layer is charged with the nodes that all share.
        work = member.call and member.call.work
        groups[*map(grouping_key, member.sites), work, member.roof].append(member)
    return [Row(group) for group in groups.values()]


def _in_fixed_order(sites: list[Site]) -> list[Site]:
    """Layers that are alike may have merged their siblings in different orders."""
    patterns = [site.pattern for site in sites]
    return sorted(sites, key=lambda site: (patterns.index(site.pattern), grouping_key(site)))


def sections_of(rows: Sequence[Row]) -> list[Section]:
    numbers = defaultdict(set)
    for row in rows:
        for prefix, number in filter(None, (stack_of(m.lead.location) for m in row.members)):
            numbers[prefix].add(number)
    stacks = {
        prefix: Section(f"{prefix}[{ranges(own)}]", len(own), [])
        for prefix, own in numbers.items()
        if len(own) > 1
    }
    rest = Section(None, 0, [])
    for row in rows:
        stack = _stack(row.first.lead)
        (rest if stack is None else stacks.get(stack, rest)).rows.append(row)
    return [section for section in (*stacks.values(), rest) if section.rows]


def _stack(site: Site) -> str | None:
    return place[0] if (place := stack_of(site.location)) else None
