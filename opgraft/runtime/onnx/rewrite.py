"""Puts an ONNX file through the pipeline."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from opgraft import pipeline
from opgraft.equivalence.errors import NotEquivalent
from opgraft.hosts.onnx import functions, loading, saving
from opgraft.hosts.onnx.model import ModelRewrite
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.lowering.descriptor import Target
from opgraft.options import Options
from opgraft.report import Report, merged
from opgraft.runtime.detect_cpu import target_or_this_cpu
from opgraft.runtime.onnx.verify.feeds import Given
from opgraft.runtime.onnx.verify.files import Pair


def rewrite(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    standard_ops: bool = False,
    verify: bool = False,
    inputs: Given = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    progress: Callable[[str], object] = lambda step: None,
) -> Report:
    """Writes `source` to `destination` with fused nodes, and says what was grafted and why.

    With `standard_ops` it gets RMSNormalization and RotaryEmbedding, and nothing of ours.
    With `verify` it is checked as `opgraft.testing.verify` does, with `inputs`, `dims` and `seed`,
    before it is put in place, and a difference raises `opgraft.testing.NotEquivalent`.
    A bad file or option raises `ValueError` or `OSError`, and leaves both files as they were.
    """
    options = Options.parse({"target": target, "policy": policy, "disable": disable})
    descriptor = target_or_this_cpu(target)
    if not verify and (inputs is not None or dims or seed):
        raise ValueError("inputs, dims and a seed are for verifying, which is not turned on")

    def check(staged: Path) -> None:
        verdict = Pair(Path(source), staged, inputs, dims or {}, seed, progress, True).verdict()
        if not verdict.equivalent:
            raise NotEquivalent(f"{destination} was not written.\n{verdict}")
        report.notes.extend([f"Verified: {verdict.summary}", *verdict.notes])

    with saving.staging_folder(Path(destination)) as staging:
        file, report = _grafted(Path(source), descriptor, options, standard_ops, progress)
        progress("writing the model")
        saving.save(file, Path(destination), staging, progress, check if verify else lambda _: None)
    return report


def explain(source: Path, options: Options, standard_ops: bool) -> Report:
    target = target_or_this_cpu(options.target)
    return _grafted(source, target, options, standard_ops, lambda step: None)[1]


def _grafted(
    source: Path, target: Target, options: Options, standard_ops: bool, progress: saving.Progress
) -> tuple[loading.ModelFile, Report]:
    def through_pipeline(file: loading.ModelFile) -> tuple[ModelRewrite, list[Report]]:
        edit = ModelRewrite(file.model, target.kernels, standard_ops)
        return edit, [pipeline.run(host, target, options) for host in edit.hosts()]

    progress("reading the model")
    file = loading.load(source)
    ours = {id_ for id_ in file.model.functions if id_[0] == DOMAIN}
    theirs, notes, left = functions.inlinable(file.model) - ours, [], list[Report]()
    if closed := len(file.model.functions) - len(ours) - len(theirs):
        notes.append(
            f"{closed} functions take a graph or have another opset, and were not searched."
        )
    if ours and not standard_ops:
        earlier = sum(node.domain == DOMAIN for node in file.model.graph.all_nodes())
        notes.append(f"{earlier} nodes were grafted before, and stay as they are.")
    undone = ours if standard_ops else set()

    progress("finding patterns")
    if theirs:
        # A trial run shows which functions hold a graft. The others keep their calls.
        functions.mark(file.model)
        functions.inline(file.model, theirs | undone)
        trial, left = through_pipeline(file)
        theirs &= functions.homes_of(file.model, trial.removed)
        file = loading.load(source)
    functions.inline(file.model, theirs | undone)
    edit, reports = through_pipeline(file)
    # The trial also saw the sites that were left, unless it grafted more than this run could.
    if left and sum(r.launches for r in left) == sum(r.launches for r in reports):
        reports = left
    notes += edit.finish(grafted=any(report.launches for report in reports))
    return file, merged(reports, target.name, options.policy, notes)
