"""A report in words. These functions take a `Report`, whose module imports this one."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from opgraft.common.messages import counted, escaped, roughly, scaled
from opgraft.common.rounding import ceil_div
from opgraft.report.figures import Change, Graph
from opgraft.report.rows import Row, places_of, rows_of
from opgraft.report.sites import Site, schedule_lines

SCREEN_LINES, SCREEN_COLUMNS = 24, 100
_NUMBER = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?(?:e[-+]\d+)?)(?![\w-])")
_MOST_NOTE_LINES, _LONGEST_PLACE = 6, 60
_ADVICE: dict[Change, str] = {
    "accelerate": "Call opgraft.accelerate(model), so that generate takes a compiled decode step.",
    "cuda graphs": 'Turn on CUDA graphs, with mode="reduce-overhead".',
    "16-bit weights": "Round the fp32 weights to 16 bits, which halves what a token reads. "
    "That changes the results.",
    "static cache": "Use a static cache, such as StaticCache, so that attention is grafted too.",
}
_ON_PROMPTS = "opgraft gains most on decode steps, and little on many tokens at once."
_TO_MEASURE = "Measure the gain, with opgraft.benchmark or opgraft bench."
_FOR_MORE = "--sites or to_text(sites=True) lists every site."


def summary(report: Any) -> str:
    """One screen: the verdict, the sites by reason, and what to do next."""
    all_notes = [[line] for line in _note_lines(report)]
    notes = _fitting(all_notes, _MOST_NOTE_LINES)
    marks = (f"Some sites are {mark}." for mark in _inexact(report.sites))
    head = [*_head(report), *marks, *(line for (line,) in notes)]
    if more := len(all_notes) - len(notes):
        head.append(f"And {counted(more, 'more line')} of notes. {_FOR_MORE}")
    tail = next_steps(advice(report))
    blocks = [[*group.lines()] for group in groups_of(report)]
    shown = _fitting(blocks, SCREEN_LINES - height([*head, *tail]) - 3)
    body = [line for block in shown for line in block]
    if more := len(blocks) - len(shown):
        body.append(f"{'':9}And {counted(more, 'more reason')}. {_FOR_MORE}")
    return joined([*head, *(["", f"{'weights':>7}  sites", *body] if body else []), *tail])


def listing(report: Any, kernels: bool) -> str:
    """Every call and near miss, the largest weights first. Alike layers share an entry."""
    rows = sorted(rows_of(report.sites, report.graphs), key=lambda row: -row.weights)
    body = (line for row in rows for line in _row_lines(row, kernels))
    return joined([*_head(report), *_note_lines(report), *body, *next_steps(advice(report))])


def why_nothing(report: Any) -> str:
    """For a report with no graft: the reason that holds for most of the weights."""
    if not (groups := groups_of(report)):
        return "no pattern was found"
    others = len(report.sites) - len(groups[0].sites)
    rest = f" (opgraft explain has the reasons for {counted(others, 'more site')})" * bool(others)
    return escaped(f"in {groups[0].patterns}, {groups[0].reason}{rest}")


def headline(report: Any) -> str:
    grafted, found = report.fused.total(), report.found.total()
    verdict = f"grafted {grafted:,} of {counted(found, 'site')}" if grafted else "nothing grafted"
    calls = [call for graph in report.graphs for call in graph.calls]
    ours = (call for call in calls if any(report.sites[site].fused for site in call.sites))
    if grafted and (weights := sum(call.work.weights for call in calls)):
        share = 100 * sum(call.work.weights for call in ours) // weights
        verdict += f", with {share or 'under 1'}% of their weights"
    return ": ".join(filter(None, [kinds_of(report.graphs), verdict]))


def kinds_of(graphs: Iterable[Graph]) -> str:
    """`decode graph, 1 token`."""
    kinds = [*dict.fromkeys(_kind(graph) for graph in graphs if graph.phase)]
    more = [counted(len(kinds) - 2, "other kind")] if kinds[2:] else []
    return "; ".join([*kinds[:2], *more])


def _kind(graph: Graph) -> str:
    if graph.phase == "images":
        return "image graph" + (f", batch {graph.tokens:,}" if graph.tokens else "")
    tokens = "any token count" if graph.tokens is None else counted(graph.tokens, "token")
    return f"{'prompt or decode' if graph.phase == 'tokens' else graph.phase} graph, {tokens}"


def changes_of(report: Any) -> list[str]:
    """The one or two that would gain most."""
    changes = {change for graph in report.graphs for change in graph.changes}
    if "accelerate" in changes:
        changes -= {"cuda graphs", "static cache"}
    return [_ADVICE[change] for change in get_args(Change) if change in changes][:2]


def advice(report: Any) -> list[str]:
    if changes := changes_of(report):
        return changes
    if report.fused:
        return [_TO_MEASURE]
    is_prompt = any(graph.phase == "prompt" for graph in report.graphs)
    return ["Keep the model as it is." + f" {_ON_PROMPTS}" * is_prompt] if report.found else []


def next_steps(steps: Sequence[str]) -> list[str]:
    labelled = (f"{label}: {step}" for label, step in zip(("Next", "Then"), steps, strict=False))
    return ["", *labelled] if steps else []


def joined(lines: Iterable[str]) -> str:
    return "\n".join(map(escaped, lines))


def shortened(place: str, most: int = _LONGEST_PLACE) -> str:
    return place if len(place) <= most else f"...{place[3 - most :]}"


@dataclass
class Group:
    """The sites that have one verdict, for a reason that differs in its numbers at most."""

    sites: list[Site] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    """Those whose calls these sites speak for, so that each call counts once."""

    @property
    def weights(self) -> int:
        return sum(row.weights for row in self.rows)

    @property
    def patterns(self) -> str:
        counts = Counter(site.pattern for site in self.sites).most_common()
        return ", ".join(f"{count:,} {pattern}" for pattern, count in counts)

    @property
    def reason(self) -> str:
        """With a range in place of each number that differs."""
        columns = zip(*(_NUMBER.split(site.reason) for site in self.sites), strict=True)
        ends = (sorted({*c}, key=float) if len({*c}) > 1 else c[:1] for c in columns)
        return "".join(f"{end[0]} to {end[-1]}" if end[1:] else end[0] for end in ends)

    def lines(self) -> Iterator[str]:
        places = [places_of([row]) for row in sorted(self.rows, key=lambda row: -row.weights)]
        where = f"at {shortened(places[0] if places else self.sites[0].location)}"
        where += " and elsewhere" * bool(places[1:])
        size = scaled(self.weights, "B") if self.weights else ""
        yield f"{size:>7}  {self.sites[0].verdict} {self.patterns}, {where}"
        yield f"{'':11}{self.reason}{_estimate(sum(row.saved_us for row in self.rows))}"


def groups_of(report: Any) -> list[Group]:
    groups: dict[tuple[str, ...], Group] = defaultdict(Group)

    def group_of(site: Site) -> Group:
        return groups[site.verdict, *_NUMBER.split(site.reason)[::2]]

    for site in report.sites:
        group_of(site).sites.append(site)
    for row in rows_of(report.sites, report.graphs):
        group_of(row.first.lead).rows.append(row)
    return sorted(groups.values(), key=lambda group: (-group.weights, -len(group.sites)))


def _head(report: Any) -> list[str]:
    fused, setting = report.fused, f"Target {report.target}, policy {report.policy}"
    counts = [f"{fused[name]} of {found} {name}" for name, found in sorted(report.found.items())]
    found = f"grafted {', '.join(counts)}" if counts else "found no pattern"
    if 0 < report.launches < fused.total():
        found += f", in {counted(report.launches, 'launch')}"
    return [f"opgraft: {headline(report)}", f"{setting}: {found}"]


def _note_lines(report: Any) -> list[str]:
    return [line for note in report.notes for line in note.splitlines()]


def _estimate(saved_us: float) -> str:
    return f": {roughly(saved_us)} in all" if saved_us else ""


def _row_lines(row: Row, kernels: bool) -> Iterator[str]:
    lead = row.first.lead
    yield ""
    extras = f", with {row.extras}" * bool(row.extras)
    weights = f", {scaled(row.weights, 'B')} of weights" * bool(row.weights)
    yield f"{len(row.members)} x {row.title}{extras}{weights}"
    yield f"    {lead.verdict}: {lead.reason}{_estimate(row.saved_us)}"
    for site, location in zip(row.first.sites, row.locations, strict=True):
        yield f"    {site.pattern} at {location}" + f": {site.problem}" * bool(site.problem)
        if site.reason != lead.reason:
            yield f"        {site.verdict}: {site.reason}"
    yield from (f"    {line}" for line in (schedule_lines(lead) if kernels else _inexact([lead])))


def _inexact(sites: Iterable[Site]) -> list[str]:
    """An approximation is never left out, whatever the detail."""
    variants = (variant for site in sites if site.schedule for variant in site.schedule.variants)
    return [*{f"approximate: {v.approximation}": 0 for v in variants if v.approximation}]


def height(lines: Iterable[str]) -> int:
    return sum(ceil_div(max(len(line), 1), SCREEN_COLUMNS) for line in lines)


def _fitting(blocks: Sequence[list[str]], room: int) -> Sequence[list[str]]:
    """The first ones, and at least one."""
    for count, block in enumerate(blocks):
        if (room := room - height(block)) < 0:
            return blocks[: max(count, 1)]
    return blocks
