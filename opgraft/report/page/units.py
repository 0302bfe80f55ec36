"""Numbers as the page writes them."""

from __future__ import annotations

import math
from collections.abc import Callable

from opgraft.common.messages import counted

_PREFIXES = dict(enumerate(("p", "n", "µ", "m", "", "k", "M", "G", "T", "P", "E"), start=-4))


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


FILTERS: dict[str, Callable[..., str]] = {
    "figure": figure,
    "scaled": scaled,
    "counted": counted,
    "percent": percent,
    "whole": "{:,}".format,
}
