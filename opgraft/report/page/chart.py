"""Lays out a roofline. x is in percent and y in pixels, so text keeps its size."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opgraft.report.figures import Call, Roof
from opgraft.report.rows import Row

_PLOT_HEIGHT, _LANE_HEIGHT = 230, 36
_MOST_TICKS = 7


class Axis(NamedTuple):
    """Logarithmic, between two powers of ten."""

    low: int
    high: int

    @classmethod
    def around(cls, values: Iterable[float]) -> Axis:
        powers = [*map(math.log10, values)]
        return cls(math.floor(min(powers) - 0.1), math.ceil(max(powers) + 0.1))

    def fraction(self, value: float) -> float:
        return (math.log10(value) - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low + 1) / _MOST_TICKS)
        return [10.0**power for power in range(self.low, self.high + 1, step)]


class Mark(NamedTuple):
    row: Row
    call: Call

    @property
    def tflops(self) -> float | None:
        """The most that it can reach, if the descriptor says."""
        floor = self.row.floor
        return self.call.work.operations / floor.least_us / 1e6 if floor else None


class Ceiling(NamedTuple):
    label: str
    tflops: float


class Chart:
    """A roof, if rates are known, over a lane for each pattern. They share the x axis."""

    lane_height = _LANE_HEIGHT

    def __init__(self, roof: Roof, rows: Sequence[tuple[Row, Call]]) -> None:
        self.roof, self.slope = roof, (roof.bandwidth_gb_s or 0) / 1e3
        rates = {"16-bit matrix units": roof.matrix_tflops, "fp32": roof.fp32_tflops}
        self.ceilings = [Ceiling(label, rate) for label, rate in rates.items() if rate]
        self.marks = [Mark(*pair) for pair in rows]
        self.lanes: dict[str, list[Mark]] = defaultdict(list)
        for mark in self.marks:
            self.lanes[mark.call.pattern].append(mark)

        peaks = [ceiling.tflops for ceiling in self.ceilings]
        ridges = [peak / self.slope for peak in peaks if self.slope]
        self.x_axis = Axis.around([1, *ridges, *(call.work.intensity for _, call in rows)])
        self.least, self.most = 10.0**self.x_axis.low, 10.0**self.x_axis.high
        ends = [self.slope * self.least, max(peaks, default=self.slope * self.most)]
        heights = [height for height in (*ends, *peaks) if height]
        heights += [mark.tflops for mark in self.marks if mark.tflops]
        # The top has room for a ceiling's label.
        self.y_axis = Axis.around([*heights, 2 * max(heights)] if heights else [1])
        self.plot_height = _PLOT_HEIGHT if heights else 0
        self.height = self.plot_height + _LANE_HEIGHT * len(self.lanes)

    def x(self, intensity: float) -> float:
        return round(100 * self.x_axis.fraction(intensity), 2)

    def y(self, tflops: float) -> float:
        return round(self.plot_height * (1 - self.y_axis.fraction(tflops)), 1)

    def outline(self, peak: float | None) -> list[tuple[float, float]]:
        """The roof under one ceiling, or under none."""
        if not peak:
            corners = [(end, self.slope * end) for end in (self.least, self.most)]
        elif not self.slope:
            corners = [(self.least, peak), (self.most, peak)]
        else:
            start = self.least, self.slope * self.least
            corners = [start, (peak / self.slope, peak), (self.most, peak)]
        return [(self.x(intensity), self.y(tflops)) for intensity, tflops in corners]

    @property
    def outlines(self) -> list[list[tuple[float, float]]]:
        return [self.outline(c.tflops) for c in self.ceilings] or [self.outline(None)]

    @property
    def missing_rates(self) -> list[str]:
        """The fields that the marks need, and the descriptor lacks."""
        units = {mark.call.work.suits_matrix_units for mark in self.marks}
        needs = {"bandwidth_gb_s": True, "matrix_tflops": True in units}
        needs["fp32_tflops"] = False in units
        return [name for name, needed in needs.items() if needed and not getattr(self.roof, name)]


def charts_of(rows: Sequence[Row]) -> list[Chart]:
    """One for each target. A logarithmic axis has no place for an op with no arithmetic."""
    roofs = defaultdict(list)
    for row in rows:
        if row.call and row.first.roof and row.call.work.intensity:
            roofs[row.first.roof].append((row, row.call))
    return [Chart(*pair) for pair in roofs.items()]
