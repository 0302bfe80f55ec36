"""`assert_equivalent` for an ONNX file."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from opgraft.equivalence.compare import blind_spots
from opgraft.equivalence.errors import NotEquivalent, WrongSite
from opgraft.equivalence.verdict import Verdict
from opgraft.options import Options
from opgraft.report import Report
from opgraft.runtime.onnx.rewrite import save_grafted
from opgraft.runtime.onnx.verify.feeds import Given
from opgraft.runtime.onnx.verify.files import Pair
from opgraft.testing.expectations import Expectation, warn_of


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
        verdict = pair.verdict()
    require_equivalent(verdict, pair.wrong_site)
    warn_of(blind_spots(verdict.outputs))
    return report


def require_equivalent(verdict: Verdict, wrong_site: WrongSite | None) -> None:
    if wrong_site:
        raise wrong_site
    if not verdict.equivalent:
        raise NotEquivalent(str(verdict))
