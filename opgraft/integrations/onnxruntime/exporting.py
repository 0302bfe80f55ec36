"""Grafts an ONNX model for a target's own kernels, wherever they are to run."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from opgraft.hosts.onnx import functions, loading
from opgraft.hosts.onnx.host import ExportHost, OnnxHost
from opgraft.hosts.onnx.model import ModelRewrite
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.targets.schema import Target


class Grafted(NamedTuple):
    edit: ModelRewrite
    hosts: list[OnnxHost]
    report: Report


def load_inlined(source: Path) -> loading.ModelFile:
    file = loading.load(source)
    if any(domain == DOMAIN for domain, *_ in file.model.functions):
        raise ValueError(f"{source}: it is rewritten already. Give the original")
    functions.inline(file.model, functions.inlinable(file.model))
    return file


def graft(
    model: ir.Model, target: Target, options: Options, kind: type[OnnxHost] = ExportHost
) -> Grafted:
    edit, hosts, reports = ModelRewrite(model, "cpu", False), list[OnnxHost](), list[Report]()
    for host in edit.hosts(kind):
        hosts.append(host)
        reports.append(driver.run(host, target, options))
    notes = edit.finish(any(host.grafts for host in hosts), narrow_weights=kind is OnnxHost)
    return Grafted(edit, hosts, merged(reports, target.name, options.policy, notes))
