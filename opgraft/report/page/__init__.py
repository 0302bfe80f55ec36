"""A report as one HTML page. Only the templates write markup, and they escape every value."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import jinja2

from opgraft.report.figures import Traffic
from opgraft.report.page import units
from opgraft.report.page.chart import charts_of
from opgraft.report.page.rows import GraphIr, rows_of, sections_of
from opgraft.report.sites import schedule_lines


def page_of(report: Any) -> str:
    """Of a `Report`, whose module imports this one."""
    graphs = report.graphs
    irs = [GraphIr(graph, report.sites) if graph.ir else None for graph in graphs]
    rows = rows_of(report.sites, graphs)
    counted = [row for row in rows if row.call]
    floors = [row.floor_us for row in counted]
    return _template("page.html").render(
        report=report,
        verdicts=Counter(site.verdict for site in report.sites),
        counted=counted,
        before=Traffic.total(row.before for row in counted),
        after=Traffic.total(row.after for row in counted),
        split_calls=sum(len(row.members) for row in counted if row.takes_steps),
        floor_us=None if None in floors else sum(filter(None, floors)),
        most_bytes=max((max(row.before.bytes, row.after.bytes) for row in counted), default=0),
        sections=sections_of(rows),
        charts=charts_of(counted),
        irs=irs,
        traced=_once([f"{d} = {n}" for graph in graphs for d, n in graph.traced_sizes.items()]),
        assumed=_once([dim for graph in graphs for dim in graph.assumed_dims]),
        failures=_once([failure for graph in graphs for failure in graph.failures]),
    )


def framed(page: str) -> str:
    """For a notebook: styles pass a frame in neither direction."""
    return _template("frame.html").render(page=page)


def _once(texts: list[str]) -> list[str]:
    return list(dict.fromkeys(texts))


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= units.FILTERS
    environment.filters["schedule_lines"] = schedule_lines
    return environment.get_template(name)
