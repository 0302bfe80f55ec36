"""Compares the outputs of two models, which may be sequences and maps too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from opgraft.verify.compare import (
    Array,
    Comparison,
    Tolerance,
    compare,
    distance,
    is_float,
    type_text,
)

Outputs = Mapping[str, Any]
"""By the original's names."""


def compare_outputs(
    ours: Outputs,
    original: Outputs,
    exact: Outputs,
    ours_fp64: Outputs | None,
    tolerance: Tolerance,
) -> list[Comparison]:
    def compared(name: str) -> Comparison:
        theirs = _elements(original[name])
        if name not in ours:
            return Comparison(name, type_text(theirs), "the other model lacks it")
        if (own := _structure(ours[name])) != (expected := _structure(original[name])):
            fault = f"it holds {str(own)[:200]}, and the original {str(expected)[:200]}"
            return Comparison(name, type_text(theirs), fault)
        wide = _elements(ours_fp64[name]) if ours_fp64 and name in ours_fp64 else None
        return compare(name, _elements(ours[name]), theirs, _elements(exact[name]), tolerance, wide)

    return [*map(compared, original)]


def are_alike(ours: Outputs, theirs: Outputs, within: float) -> dict[str, bool]:
    """For each of `theirs`. Integers must be equal."""

    def is_alike(name: str) -> bool:
        first, second = _elements(ours[name]), _elements(theirs[name])
        if is_float(first) and is_float(second):
            return distance(first, second) <= within
        return np.array_equal(first, second)

    return {name: name in ours and is_alike(name) for name in theirs}


def overflows(rounded: Outputs, exact: Outputs) -> bool:
    def finite(output: Any) -> int:
        array = _elements(output)
        return int(np.isfinite(array).sum()) if is_float(array) else 0

    return any(finite(rounded[name]) != finite(exact[name]) for name in rounded)


def _structure(output: Any, is_part: bool = False) -> object:
    if isinstance(output, dict):
        return sorted(output)
    if isinstance(output, list):
        return [_structure(part, is_part=True) for part in output]
    return type_text(np.asarray(output)) if is_part else "one tensor"


def _elements(output: Any) -> Array:
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)], np.float32)
    if isinstance(output, list):
        return np.concatenate([_elements(part).ravel() for part in output] or [np.zeros(0)])
    return np.asarray(output)
