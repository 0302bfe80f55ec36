"""Puts a `torch.export` program through the pipeline."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import importlib
import logging
import zipfile
from pathlib import Path
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter

from opgraft.common.staging import errors_naming, staging_for
from opgraft.hosts.fx.host import FxHost, parts_of
from opgraft.hosts.fx.internals import cond, flat_inputs_of, view_to_reshape
from opgraft.hosts.fx.programs import decompose, functionalize, preserving_signatures, recompose
from opgraft.integrations.torch_compile import backend
from opgraft.integrations.torch_compile.graphs import require_runner, target_for
from opgraft.integrations.torch_compile.whole_matmuls import decomp_table
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.runtime.launch import device_type_for
from opgraft.targets.schema import Target
from opgraft.verify.torch import site_checks
from opgraft.verify.torch.subgraphs import snapshot
from opgraft.verify.verdict import CannotJudge


def explain(source: Any, options: Options) -> Report:
    report = grafted(opened(source), options, only_plan=True)[1]
    report.files.update(files_of(source))
    return report


def rewrite(source: Any, options: Options) -> tuple[ExportedProgram, Report]:
    """`source` stays as it is, and shares its weights with the new program."""
    program = opened(source)
    if options.verify:
        with site_checks.watching() as unchecked:
            _run_example(grafted(program, options)[0])
        if unchecked:
            raise CannotJudge("\n".join(["we cannot judge it on its example inputs.", *unchecked]))
    rewritten, report = grafted(program, dataclasses.replace(options, verify=False))
    if options.verify and report.launches:
        report.notes.append("Verified: each grafted call agrees with the nodes that it replaced.")
    report.files.update(files_of(source))
    backend.keep_report(report)
    # A functional graph copies what the original writes in place, which is a loss without a graft.
    return rewritten if report.launches else copy.copy(program), report


def grafted(
    program: ExportedProgram, options: Options, only_plan: bool = False
) -> tuple[ExportedProgram, Report]:
    """With the option `verify` its calls check themselves, and it cannot be saved."""
    plain = functionalize(program)
    values = (node.meta.get("val") for node in plain.graph.find_nodes(op="placeholder"))
    inputs = [value for value in values if isinstance(value, torch.Tensor)]
    target, device_type = target_for(options, inputs), None
    if not only_plan:
        require_runner(target, options.emulate)
        present = [tensor.device.type for tensor in inputs]
        device_type = device_type_for(target.kernels, present, options.emulate)
    with preserving_signatures(plain):
        reports = [_graft(p, target, options, device_type) for p in parts_of(plain.graph_module)]
    plain.validate()
    return plain, merged(reports, target.name, options.policy, [])


def _graft(part: GraphModule, target: Target, options: Options, device_type: str | None) -> Report:
    graph, fallback = part.graph, not (options.strict or options.verify)
    composites = decompose(graph, decomp_table())
    before = snapshot(graph) if options.verify else None
    host = FxHost(
        graph, device_type=device_type, cuda_graphs=False, fallback=fallback, may_guard=False
    )
    report = driver.run(host, target, options)
    if before:
        site_checks.install(before, host, options)
    recompose(graph, composites, host.grafts)
    # torch has turned reshapes into views, which take only the traced strides.
    view_to_reshape(part)
    part.recompile()
    return report


def rewrite_to(source: Any, destination: Path, options: Options) -> tuple[ExportedProgram, Report]:
    with staging_for(destination, options.files) as staging:
        program, report = rewrite(source, options)
        with errors_naming(destination), (staged := staging.folder / "program").open("wb") as file:
            torch.export.save(program, file)
        staging.publish({staged: destination})
    report.files.update(files_of(destination))
    return program, report


def example_of(program: ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if program.example_inputs is None:
        raise ValueError("the program has no example_inputs to be checked on")
    return cast(tuple[tuple[Any, ...], dict[str, Any]], program.example_inputs)


def _run_example(program: ExportedProgram) -> None:
    """Its graph alone is run, which writes to no buffer."""
    inputs = flat_inputs_of(program)(*example_of(program))
    with torch.no_grad():
        _BothBranches(program.graph_module).run(*inputs)


class _BothBranches(Interpreter):
    """An example takes one side of a `torch.cond`, whose operands serve the other as well."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not cond:
            return super().call_function(target, args, kwargs)
        taken, other = args[1:3] if args[0] else args[2:0:-1]
        with contextlib.suppress(RuntimeError, IndexError):
            _BothBranches(other).run(*args[3])
        return _BothBranches(taken).run(*args[3])


def opened(source: Any) -> ExportedProgram:
    """`source` is a program already, or the path of one."""
    if isinstance(source, ExportedProgram):
        return source
    # A file names the classes of its outputs, and a command has no other way to import them.
    with contextlib.suppress(ImportError):
        importlib.import_module("transformers.modeling_outputs")
    causes: list[object] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """torch logs the real cause, and raises an error that points to the log."""
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return not record.exc_info

    log = logging.getLogger("torch.export")
    log.addFilter(keep_cause)
    try:
        with Path(source).open("rb") as file:
            return torch.export.load(file)
    except (RuntimeError, zipfile.BadZipFile) as error:
        raise ValueError(f"torch.export cannot load {source}: {[*causes, error][0]}") from None
    finally:
        log.removeFilter(keep_cause)


def files_of(source: Any) -> dict[Path, str]:
    is_file = not isinstance(source, ExportedProgram)
    return {Path(source).absolute(): "it is the model"} if is_file else {}
