"""A report or a benchmark as one HTML page. Only templates write markup, and they escape values."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import jinja2
from msgspec.structs import replace

from opgraft.common.messages import counted, duration, figure, roughly, scaled
from opgraft.report import text
from opgraft.report.figures import Traffic
from opgraft.report.page.chart import charts_of
from opgraft.report.page.listing import GraphIr
from opgraft.report.rows import rows_of, sections_of
from opgraft.report.sites import schedule_lines


def page_of(report: Any) -> str:
    """Of a `Report`, whose module imports this one."""
    steps = text.advice(report)
    return _template("page.html").render(view=_view_of(report), advice=steps)


def benchmark_page_of(benchmark: Any) -> str:
    """Of a `Benchmark`, likewise. Its roofs have the bandwidth that it measured."""
    views = [_view_of(one.report, benchmark.bandwidth_gb_s) for one in benchmark.measurements]
    return _template("benchmark.html").render(benchmark=benchmark, views=views)


def _view_of(report: Any, bandwidth_gb_s: float | None = None) -> dict[str, Any]:
    graphs = report.graphs
    if bandwidth_gb_s:
        graphs = [replace(g, roof=replace(g.roof, bandwidth_gb_s=bandwidth_gb_s)) for g in graphs]
    rows = rows_of(report.sites, graphs)
    counted = [row for row in rows if row.call]
    floors = [row.floor_us for row in counted]
    return dict(
        report=report,
        headline=text.headline(report),
        verdicts=Counter(site.verdict for site in report.sites),
        counted=counted,
        before=Traffic.total(row.before for row in counted),
        after=Traffic.total(row.after for row in counted),
        split_calls=sum(len(row.members) for row in counted if row.takes_steps),
        floor_us=None if None in floors else sum(filter(None, floors)),
        most_bytes=max((max(row.before.bytes, row.after.bytes) for row in counted), default=0),
        sections=sections_of(rows),
        charts=charts_of(counted),
        irs=[GraphIr(graph, report.sites) if graph.ir else None for graph in graphs],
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
    environment.filters |= _FILTERS
    return environment.get_template(name)


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.2f}%"


_FILTERS: dict[str, Callable[..., Any]] = {
    "figure": figure,
    "scaled": scaled,
    "roughly": roughly,
    "duration": duration,
    "counted": counted,
    "percent": percent,
    "schedule_lines": schedule_lines,
    "whole": "{:,}".format,
}
