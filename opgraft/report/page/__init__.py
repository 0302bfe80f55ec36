"""A report as one HTML page. Only the templates write markup, and they escape every value."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import jinja2

from opgraft.common.messages import counted
from opgraft.report.figures import Traffic
from opgraft.report.page.chart import charts_of
from opgraft.report.page.rows import GraphIr, rows_of, sections_of
from opgraft.report.sites import schedule_lines

_PREFIXES = dict(enumerate(("p", "n", "µ", "m", "", "k", "M", "G", "T", "P", "E"), start=-4))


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
    environment.filters |= _FILTERS
    return environment.get_template(name)


def figure(number: float) -> str:
    """Three digits, with no exponent."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 1000 else f"{rounded:g}"


def scaled(number: float, unit: str) -> str:
    """`1.25 MB`."""
    rounded = float(f"{number:.3g}")
    power = math.floor(math.log10(rounded) / 3) if rounded else 0
    power = min(max(power, min(_PREFIXES)), max(_PREFIXES))
    return f"{figure(rounded / 1000**power)} {_PREFIXES[power]}{unit}"


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.2f}%"


_FILTERS: dict[str, Callable[..., Any]] = {
    "figure": figure,
    "scaled": scaled,
    "counted": counted,
    "percent": percent,
    "schedule_lines": schedule_lines,
    "whole": "{:,}".format,
}
