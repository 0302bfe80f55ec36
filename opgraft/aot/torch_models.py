"""`emit` for a module or a function."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from opgraft.aot.folder import Emitted, Folder, Site
from opgraft.aot.kernels import Call, site_of, write_kernels
from opgraft.aot.whole_model import WholeModel
from opgraft.common.extras import require
from opgraft.hosts.fx import internals
from opgraft.hosts.fx.host import FxHost, parts_of
from opgraft.hosts.fx.internals import PlainAOTInput, tree_leaves, uncompiled, view_to_reshape
from opgraft.hosts.fx.locations import input_name
from opgraft.hosts.fx.programs import functionalize, preserving_signatures
from opgraft.integrations.torch_compile.graft_pass import traced_calls
from opgraft.integrations.torch_compile.graphs import NO_GRAPH, call_once, refuse_bad_call
from opgraft.integrations.torch_compile.whole_matmuls import trace_for
from opgraft.ir.fused import FusedOp
from opgraft.kernels.mlir.expansion import has_function
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.runtime import launch, specs, torch_ops  # noqa: F401 (registers the ops)
from opgraft.targets.detect import resolve_target

_TO_TORCH = "torchdynamo-export-to-torch-backend-pipeline"
_AS_INDUCTOR_DOES = ("clamp", "gelu", "hardsigmoid", "hardswish", "hardtanh", "silu")
"""Our patterns match Inductor's decompositions of these. torch-mlir cannot lower all its others."""
_NOT_DECOMPOSED = ("addmm", "bmm", "clamp_max", "clamp_min", "mm")


class _WholeModelHost(FxHost):
    def obstacle(self, op: FusedOp[Any]) -> str | None:
        lacking = None if has_function(op) else "opgraft cannot write it as a function in MLIR"
        return super().obstacle(op) or lacking


def emit(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dialect: str | None,
    dynamic_shapes: Any,
    output: Path,
) -> Emitted:
    refuse_bad_call(model, inputs)
    devices = [t.device for t in tree_leaves([inputs, kwargs]) if isinstance(t, torch.Tensor)]
    target, folder = resolve_target(options.target, devices), Folder(output)
    device_type = next((device.type for device in devices if device.type != "cpu"), "cpu")

    def grafted(graph: Graph) -> tuple[FxHost, Report]:
        view_to_reshape(graph.owning_module)
        kind = FxHost if dialect is None else _WholeModelHost
        host = kind(graph, device_type=device_type, cuda_graphs=True)
        host.calls_python = False
        return host, driver.run(host, target, options)

    if dialect is not None:
        whole = WholeModel(dialect)
        program = _exported(uncompiled(model), inputs, kwargs, dynamic_shapes)
        with preserving_signatures(program):
            host, report = grafted(program.graph)
        return _whole_model(program, host, report, whole, folder)

    calls, reports = list[tuple[Call | None, Site]](), list[Report]()

    def plan(names: list[str], graph: GraphModule, _: Sequence[Any], **__: Any) -> Any:
        for part in parts_of(graph):
            host, report = grafted(GraphModule(part, copy.deepcopy(part.graph)).graph)
            calls.extend(_calls_of(host, names if part is graph else []))
            reports.append(report)
        return internals.make_boxed_func(graph)

    def backend(graph: GraphModule, examples: Sequence[Any]) -> Any:
        names = list(map(input_name, graph.graph.find_nodes(op="placeholder")))
        return trace_for(functools.partial(plan, names), graph, examples)

    call_once(model, inputs, kwargs, backend, dynamic=False)
    if not reports:
        raise ValueError(NO_GRAPH)
    return write_kernels(calls, target, merged(reports, target.name, options.policy, []), folder)


def _calls_of(host: FxHost, names: list[str]) -> Iterator[tuple[Call | None, Site]]:
    """`names` are those of the inputs of Dynamo's graph."""

    def name_of(host_id: str) -> str | None:
        node = host.nodes[host_id]
        is_input = node.op == "placeholder" and isinstance(node.meta.get("desc"), PlainAOTInput)
        return names[node.meta["desc"].idx] if names and is_input else None

    for graft in host.grafts:
        call = None
        for traced in traced_calls([graft]):
            op, spec, like = specs.prepared(traced.pattern, traced.spec, traced.layouts)
            op.schedule = spec.schedule
            views = specs.views_of(op, [*traced.layouts, *specs.layouts_of(like)])
            call = Call.of(op, views) if any(result.numel() for result in like) else None
        yield call, site_of(graft.op, host, name_of)


def _whole_model(
    program: torch.export.ExportedProgram,
    host: FxHost,
    report: Report,
    whole: WholeModel,
    folder: Folder,
) -> Emitted:
    for graft in host.grafts:
        graft.call.update_arg(1, whole.name_for(graft.op))

    def placeholder(op: Any) -> tuple[str, list[Any], list[Any]] | None:
        if not op.attributes["name"].value.startswith("torch.opgraft."):
            return None
        operands, name = (operand.owner for operand in op.operands)
        (unpacking,) = (use.owner for use in op.result.uses)
        return name.attributes["value"].value, list(operands.operands), list(unpacking.results)

    importer = require("torch_mlir.extras.fx_importer").FxImporter(context=whole.context)
    try:
        importer.import_program(program)
    except NotImplementedError as error:
        raise ValueError(f"torch-mlir cannot import this model: {error}") from None
    return whole.write(importer.module, placeholder, _TO_TORCH, report, folder)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _exported(
    model: Callable[..., Any], inputs: Sequence[Any], kwargs: dict[str, Any], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    """As a graph that both our patterns and torch-mlir can read."""
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    table = torch.export.default_decompositions()
    table.update(require("torch_mlir.extras.fx_decomp_util").get_decomposition_table())
    inductors = internals.select_decomp_table()
    table.update({op: inductors[op] for op in inductors if _name(op) in _AS_INDUCTOR_DOES})
    for op in [op for op in table.keys() if _name(op) in _NOT_DECOMPOSED]:  # noqa: SIM118 (not a dict)
        table.pop(op)
    with torch.no_grad():
        program = torch.export.export(module, tuple(inputs), kwargs, dynamic_shapes=dynamic_shapes)
        # Decomposed, attention has other strides. Only a write can tell a view from a copy.
        nodes = (node for part in parts_of(program.graph_module) for node in part.graph.nodes)
        if not any(_writes(node.target) for node in nodes):
            view_to_reshape(program.graph_module)
    program = functionalize(program, table)
    # torch-mlir lowers only a sorted top-k, and any order serves for an unsorted one.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        node.args = node.args[:4]
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "sorted"}
    return program


def _writes(target: Any) -> bool:
    return isinstance(target, internals.OpOverload) and internals.schema_of(target).is_mutable


def _name(op: Any) -> str:
    return str(op.__name__).partition(".")[0]
