"""The way of one graph through opgraft."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.fused import FusedOp, custom_ops, scheduled_ops
from opgraft.ir.host import Host
from opgraft.ir.module import new_context, verify
from opgraft.passes import NODE_PASSES, PASSES
from opgraft.passes.canonicalize import Canonicalize
from opgraft.passes.custom import match_custom
from opgraft.passes.fusion import fuse
from opgraft.pipeline.lower import lower, veto
from opgraft.pipeline.options import Options
from opgraft.report import Report, sites_of
from opgraft.report.recorder import Recorder
from opgraft.targets.schema import Target

_log = logging.getLogger(__package__)


def run(host: Host, target: Target, options: Options, every_legal_op: bool = False) -> Report:
    module, recorder = host.import_graph(), Recorder(host, target)
    recorder.imported(module)
    savings = _transform(module, host, target, options, every_legal_op)
    recorder.lowered(module, savings)
    host.graft(module)
    sites = sites_of(module, host, options.disable)
    notes = options.tuning.notes(target, host.node_by_node)
    if not host.calls_python and (names := ", ".join(kind.pattern() for kind in custom_ops())):
        notes.append(f"Only graphs that torch runs are searched for {names}.")
    launches, graphs = len(scheduled_ops(module)), [recorder.grafted(module)]
    report = Report(target.name, options.policy, sites, notes, launches, graphs=graphs)
    report.files.update(options.files)
    return report


def lowered(host: Host, target: Target, options: Options, every_legal_op: bool) -> ModuleOp:
    """With `every_legal_op` the policy decides only what is merged. The tuner times the rest."""
    module = host.import_graph()
    _transform(module, host, target, options, every_legal_op)
    return module


def _transform(
    module: ModuleOp, host: Host, target: Target, options: Options, every_legal_op: bool
) -> dict[FusedOp[Any], float]:
    _checkpoint("import", module)
    for graph_pass in NODE_PASSES if host.node_by_node else PASSES:
        graph_pass().apply(new_context(), module)
        _checkpoint(graph_pass.name, module)
        if graph_pass is Canonicalize and host.calls_python and custom_ops():
            match_custom(module, veto(target, options, host))
            _checkpoint("match-custom", module)
    fuse(module, veto(target, options, host))
    _checkpoint("fuse", module)
    chosen = replace(options, policy="always") if every_legal_op else options
    savings = lower(module, target, chosen, host)
    _checkpoint("lower", module)
    return savings


def _checkpoint(step: str, module: ModuleOp) -> None:
    _log.debug("// after %s\n%s", step, module)
    verify(module)
