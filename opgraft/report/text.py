"""A report as it is printed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from opgraft.report.layers import any_layer, likeness
from opgraft.report.sites import Site


def site_lines(sites: Sequence[Site]) -> Iterator[str]:
    groups = defaultdict(list)
    for site in sites:
        groups[likeness(site)].append(site)
    for group in groups.values():
        yield ""
        yield from _describe(group)


def schedule_lines(site: Site) -> Iterator[str]:
    if site.launch:
        yield f"in one launch: {site.launch}"
    if site.schedule and site.schedule.storage:
        yield f"weights stored as {'; '.join(dict.fromkeys(map(str, site.schedule.storage)))}"
    for variant in site.schedule.variants if site.schedule else ():
        yield f"{f'tokens <= {variant.max_tokens}: ' if variant.max_tokens else ''}{variant}"


def _describe(group: Sequence[Site]) -> Iterator[str]:
    site = group[0]
    several = len({member.location for member in group}) > 1
    place = any_layer(site.location) if several else site.location
    yield f"{len(group)} x {site.pattern} at {place}"
    if site.problem:
        yield f"    {site.problem}"
    yield f"    {site.verdict}: {site.reason}"
    yield from (f"    {line}" for line in schedule_lines(site))
