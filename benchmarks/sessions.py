"""Times onnxruntime sessions side by side, each with the default options."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Mapping
from functools import partial

import archspec.cpu
import numpy as np
import onnxruntime
from timing import medians, seconds

_BURST_SECONDS = 0.4
_PAUSE_SECONDS = 0.1
"""The threads of the session before keep spinning for a while."""

Sessions = Mapping[str, onnxruntime.InferenceSession]


def describe_runtime() -> str:
    cpu = f"{archspec.cpu.host().name} CPU, {os.cpu_count()} cores"
    return f"{cpu}, onnxruntime {onnxruntime.__version__}"


def milliseconds(sessions: Sessions, feeds: dict[str, np.ndarray], rounds: int) -> dict[str, float]:
    """The median over rounds of the median run in a burst."""

    def burst(session: onnxruntime.InferenceSession) -> float:
        time.sleep(_PAUSE_SECONDS)
        times: list[float] = []
        while sum(times) < _BURST_SECONDS or len(times) < 3:
            times.append(seconds(partial(session.run, None, feeds), "cpu"))
        return statistics.median(times) * 1e3

    return medians({name: partial(burst, s) for name, s in sessions.items()}, rounds)


def errors(sessions: Sessions, feeds: dict[str, np.ndarray]) -> dict[str, float]:
    """Of each first output, against that of the first session."""
    outputs = {name: session.run(None, feeds)[0] for name, session in sessions.items()}
    first = next(iter(outputs.values()))
    return {name: np.linalg.norm(o - first) / np.linalg.norm(first) for name, o in outputs.items()}
