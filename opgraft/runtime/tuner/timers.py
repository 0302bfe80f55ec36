"""Timing on the host's clock."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from opgraft.runtime.tuner.sites import Timer

_LEAST_SECONDS = 2e-3
"""Of one measurement."""


def clock_timer(work: Callable[[], object], runs: int) -> Timer:
    """`work` makes so many `runs`, and has finished them when it returns."""

    def seconds(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - start) / repeats

    work()
    repeats = math.ceil(_LEAST_SECONDS / seconds(1))
    return lambda: seconds(repeats) / runs
