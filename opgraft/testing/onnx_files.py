"""`assert_equivalent` for an ONNX file."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from opgraft.integrations.onnxruntime.rewrite import save_grafted
from opgraft.pipeline.options import Options
from opgraft.report import Report
from opgraft.verify.compare import blind_spots
from opgraft.verify.onnx.feeds import Given
from opgraft.verify.onnx.files import Pair
from opgraft.verify.verdict import CannotJudge, Expectation, NotEquivalent, warn_of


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
        report = save_grafted(source, rewritten, options, standard_ops)
        expected.check(report)
        pair = Pair(source, rewritten, inputs, dims, seed, is_rewrite=True, options=options)
        caveats = require_equivalent(pair)
    warn_of(caveats)
    return report


def require_equivalent(pair: Pair) -> list[str]:
    """Returns its caveats. Whoever gives empty or NaN inputs is testing just those."""
    verdict = pair.verdict()
    if pair.wrong_site:
        raise pair.wrong_site
    if verdict.outcome == "differ":
        raise NotEquivalent(str(verdict))
    if verdict.outcome == "cannot judge" and pair.has_plain_inputs:
        raise CannotJudge(str(verdict))
    return blind_spots(verdict.outputs) or verdict.blind_spots
