"""A check of a model in which nothing was grafted proves nothing."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

from opgraft.ir.fused import FUSED_OPS
from opgraft.pipeline.options import require_known
from opgraft.report import Report
from opgraft.verify.verdict import NotEquivalent


class Expectation:
    def __init__(self, counts: Mapping[str, int]) -> None:
        if not isinstance(counts, Mapping) or not all(type(n) is int for n in counts.values()):
            raise ValueError(f'expect is {counts!r}: give counts by pattern, as in {{"rope": 4}}')
        require_known("pattern", counts, FUSED_OPS)
        self.counts = counts

    def check(self, report: Report) -> None:
        """Expecting a count of 0 is the way to say that nothing need be grafted."""
        fused = report.fused
        wrong = [
            f"expected {count} {pattern}, and {fused[pattern]} grafted"
            for pattern, count in self.counts.items()
            if fused[pattern] != count
        ]
        if wrong or not (fused or self.counts):
            raise NotEquivalent(f"{'; '.join(wrong) or 'nothing was grafted'}\n{report}")


def warn_of(blind_spots: Iterable[str]) -> None:
    for blind_spot in blind_spots:
        warnings.warn(f"opgraft: {blind_spot}", stacklevel=4)
