"""The page's table, with a row for each call or near miss, and the IR lines that rows point to."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgraft.ir import core
from opgraft.lowering.roofline import Roofline
from opgraft.report.figures import Call, Graph, Listing, Roof, Traffic
from opgraft.report.sites import Site, folded, grouping_key, ranges, stack_of

_NOTES = re.compile(r" (?:host \[\[|remarks \[\{|schedule \{)")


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
        counts = Counter(site.pattern for site in self.first.sites)
        return " + ".join(f"{count} {name}".removeprefix("1 ") for name, count in counts.items())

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
        paths = list(dict.fromkeys(location.partition(" (")[0] for location in near))
        paths = [path for path in paths if not any(p.startswith(f"{path}.") for p in paths)]
        if len(paths) == 1:
            return paths[0]
        parts, shared = [path.split(".") for path in paths], 0
        while len({tuple(part[: shared + 1]) for part in parts}) == 1:
            shared += 1
        rests = ", ".join(".".join(part[shared:]) for part in parts)
        return f"{'.'.join(parts[0][:shared])}.{{{rests}}}" if shared else rests

    @property
    def before(self) -> Traffic:
        return Traffic.total(member.call.before for member in self.members if member.call)

    @property
    def after(self) -> Traffic:
        return Traffic.total(member.call.after for member in self.members if member.call)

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
