"""Puts an ONNX file through the pipeline, for onnxruntime or for another target's kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from opgraft.common.messages import counted
from opgraft.common.staging import require_writable, staging_for
from opgraft.hosts.onnx import functions, loading, saving
from opgraft.hosts.onnx.genai import model_in
from opgraft.hosts.onnx.host import ExportHost, OnnxHost
from opgraft.hosts.onnx.model import ModelRewrite
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.hosts.onnx.standard import opsets
from opgraft.integrations.onnxruntime.folders import rewrite_folder
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.targets.detect_cpu import target_or_this_cpu
from opgraft.targets.schema import Target
from opgraft.verify.onnx import sessions
from opgraft.verify.onnx.feeds import Given, given_files
from opgraft.verify.onnx.files import Pair
from opgraft.verify.verdict import CannotJudge, NotEquivalent

_MOST_CALLS_LOADED = 700
"""onnxruntime's time to load a model grows with the square of its function calls."""


def rewrite(
    source: Path,
    destination: Path,
    options: Options,
    standard_ops: bool,
    inputs: Given | Sequence[Given],
    dims: Mapping[str, int],
    seed: int,
    progress: saving.Progress,
) -> Report:
    """A file, or a folder of onnxruntime-genai's."""
    if not options.verify and (inputs is not None or dims or seed):
        raise ValueError("inputs, dims and a seed are for verifying, which is not turned on")

    def rewrite_file(original: Path, output: Path) -> Report:
        def check(staged: Path) -> None:
            pair = Pair(original, staged, inputs, dims, seed, progress, True, options)
            verdict = pair.verdict()
            if not verdict.equivalent:
                error = NotEquivalent if verdict.outcome == "differ" else CannotJudge
                raise error(f"{destination} was not written.\n{verdict}")
            notes.extend([f"Verified: {verdict.summary}", *verdict.notes])

        require_writable(output, given_files(inputs))
        checked = check if options.verify else lambda _: None
        return save_grafted(original, output, options, standard_ops, progress, checked)

    reminder = "A file holds no tiles: `inference_session` and `library` need the tuning too."
    notes = [reminder] if options.tuning.entries and not (standard_ops or source.is_dir()) else []
    if source.is_dir():
        report = rewrite_folder(source, destination, options, rewrite_file, progress)
    else:
        report = rewrite_file(source, destination)
    report.notes.extend(notes)
    report.files.update(given_files(inputs))
    return report


def save_grafted(
    source: Path,
    destination: Path,
    options: Options,
    standard_ops: bool = False,
    progress: saving.Progress = lambda step: None,
    check: Callable[[Path], object] = lambda staged: None,
    every_legal_op: bool = False,
) -> Report:
    target = target_or_this_cpu(options.target)
    with staging_for(destination, options.files) as staging:
        file, report = _grafted(source, target, options, standard_ops, progress, every_legal_op)
        progress("writing the model")

        def checks(staged: Path) -> None:
            if functions.calls_in(file.model) <= _MOST_CALLS_LOADED:
                progress("loading it in onnxruntime")
                _require_loading(source, staged, destination)
            check(staged)

        report.files.update(saving.save(file, staging, progress, checks))
    return report


def _require_loading(source: Path, staged: Path, destination: Path) -> None:
    """A source that does not load on a CPU, as in bf16, may be meant for another provider."""
    if (refusal := sessions.refusal_of(staged)) and not sessions.refusal_of(source):
        cause = f"onnxruntime loads {source}, and would refuse its rewrite: {refusal}"
        raise ValueError(f"{destination} was not written: {cause}")


def explain(source: Path, options: Options, standard_ops: bool) -> Report:
    target = target_or_this_cpu(options.target)
    return _grafted(model_in(source), target, options, standard_ops)[1]


def _grafted(
    source: Path,
    target: Target,
    options: Options,
    standard_ops: bool,
    progress: saving.Progress = lambda step: None,
    every_legal_op: bool = False,
) -> tuple[loading.ModelFile, Report]:
    def through_pipeline(file: loading.ModelFile) -> tuple[ModelRewrite, list[Report]]:
        edit = ModelRewrite(file.model, target.kernels, standard_ops)
        reports = [driver.run(host, target, options, every_legal_op) for host in edit.each_host()]
        return edit, reports

    progress("reading the model")
    file = loading.load(source)
    ours = {id_ for id_ in file.model.functions if id_[0] == DOMAIN}
    theirs, notes, left = functions.inlinable(file.model) - ours, [], list[Report]()
    if closed := len(file.model.functions) - len(ours) - len(theirs):
        notes.append(
            f"Not searched: {counted(closed, 'function')} with another opset or a graph attribute."
        )
    if ours and not standard_ops:
        earlier = sum(node.domain == DOMAIN for node in file.model.graph.all_nodes())
        notes.append(f"An earlier rewrite has grafted {counted(earlier, 'node')} already.")
    undone = ours if standard_ops else set()

    progress("finding patterns")
    if theirs:
        # A trial run shows which functions hold a graft. The others keep their calls.
        functions.mark(file.model)
        functions.inline(file.model, theirs | undone)
        trial, left = through_pipeline(file)
        origins = functions.origins_of(file.model, trial.removed)
        if standard_ops and trial.removed:
            origins |= opsets.to_be_inlined(file.model)
        theirs &= origins
        file = loading.load(source)
    functions.inline(file.model, theirs | undone)
    edit, reports = through_pipeline(file)
    # The trial also saw the sites that were left, unless it grafted more than this run could.
    if left and sum(r.launches for r in left) == sum(r.launches for r in reports):
        reports = left
    notes += edit.finish(grafted=any(report.launches for report in reports))
    report = merged(reports, target.name, options.policy, notes)
    report.files.update(file.files)
    return file, report


def load_inlined(source: Path) -> loading.ModelFile:
    file = loading.load(model_in(source))
    if any(domain == DOMAIN for domain, *_ in file.model.functions):
        raise ValueError(f"{source}: it is rewritten already. Give the original")
    functions.inline(file.model, functions.inlinable(file.model))
    return file


def graft(
    model: ir.Model, target: Target, options: Options, kind: type[OnnxHost] = ExportHost
) -> tuple[ModelRewrite, Report]:
    edit = ModelRewrite(model, "cpu", False)
    reports = [driver.run(host, target, options) for host in edit.each_host(kind)]
    notes = edit.finish(any(host.grafts for host in edit.hosts), narrow_weights=kind is OnnxHost)
    return edit, merged(reports, target.name, options.policy, notes)
