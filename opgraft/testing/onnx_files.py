"""`assert_equivalent` for an ONNX file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opgraft.equivalence.compare import blind_spots
from opgraft.equivalence.errors import NotEquivalent
from opgraft.options import Options
from opgraft.report import Report
from opgraft.runtime.onnx.rewrite import rewrite
from opgraft.runtime.onnx.verify.feeds import Given
from opgraft.runtime.onnx.verify.files import Pair
from opgraft.testing.expectations import Expectation, warn_of


def given_inputs(inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Given:
    """Arrays in order, one mapping or one .npz file, and any more by name."""
    first = inputs[0] if len(inputs) == 1 else None
    if isinstance(first, str | os.PathLike):
        if Path(first).suffix.lower() == ".onnx":
            raise ValueError("to compare two ONNX files, call opgraft.testing.verify")
        if kwargs:
            raise ValueError("give the inputs in a file or in kwargs, not in both")
        return first
    return {**(first if isinstance(first, Mapping) else dict(enumerate(inputs))), **kwargs}


def check(
    source: Path,
    inputs: Given,
    dims: Mapping[str, int],
    seed: int,
    options: Options,
    standard_ops: bool,
    expected: Expectation,
) -> Report:
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        rewritten = Path(folder) / "rewritten.onnx"
        report = rewrite(
            source,
            rewritten,
            target=options.target,
            policy=options.policy,
            disable=options.disable,
            standard_ops=standard_ops,
        )
        expected.check(report)
        pair = Pair(source, rewritten, inputs, dims, seed, is_rewrite=True)
        verdict = pair.verdict()
    if pair.wrong_site:
        raise pair.wrong_site
    if not verdict.equivalent:
        raise NotEquivalent(str(verdict))
    warn_of(blind_spots(verdict.outputs))
    return report
