"""Compares the outputs of two models, which may be sequences and maps too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from opgraft.equivalence.compare import OUTPUTS, Array, Comparison, compare, type_text

Outputs = Mapping[str, Any]
"""By the original's names."""


def compare_outputs(
    ours: Outputs, original: Outputs, exact: Outputs, meaning: Outputs
) -> list[Comparison]:
    def compared(name: str) -> Comparison:
        theirs = _elements(original[name])
        if name not in ours:
            return Comparison(name, type_text(theirs), "the other model lacks it")
        if (own := _structure(ours[name])) != (expected := _structure(original[name])):
            fault = f"it holds {str(own)[:200]}, and the original {str(expected)[:200]}"
            return Comparison(name, type_text(theirs), fault)
        meant = _elements(meaning[name]) if name in meaning else None
        return compare(name, _elements(ours[name]), theirs, _elements(exact[name]), OUTPUTS, meant)

    return [*map(compared, original)]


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
