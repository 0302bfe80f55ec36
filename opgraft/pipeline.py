"""The way of one graph through opgraft."""

from __future__ import annotations

import logging

from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.host import Host
from opgraft.ir.module import new_context, verify
from opgraft.lower import lower
from opgraft.lowering.descriptor import Target
from opgraft.options import Options
from opgraft.passes import PASSES
from opgraft.report import Report, sites_of

_log = logging.getLogger(__name__)


def run(host: Host, target: Target, options: Options) -> Report:
    module = host.import_graph()
    _checkpoint("import", module)
    for graph_pass in PASSES:
        graph_pass().apply(new_context(), module)
        _checkpoint(graph_pass.name, module)
    lower(module, target, options, host)
    _checkpoint("lower", module)
    host.graft(module)
    return Report(target.name, options.policy, sites_of(module, host))


def _checkpoint(step: str, module: ModuleOp) -> None:
    _log.debug("// after %s\n%s", step, module)
    verify(module)
