"""`emit` for an ONNX file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from opgraft.aot.folder import Emitted, Folder, Site
from opgraft.aot.kernels import Call, site_of, write_kernels
from opgraft.aot.whole_model import WholeModel
from opgraft.common.extras import require
from opgraft.hosts.onnx.host import ExportHost, OnnxHost
from opgraft.hosts.onnx.signature import Signature
from opgraft.integrations.onnxruntime import rewrite
from opgraft.ir.types import static_size, type_of
from opgraft.pipeline.options import Options
from opgraft.runtime.onnxruntime.op_table import views_of
from opgraft.targets.detect_cpu import target_or_this_cpu
from opgraft.verify.onnx.input_shapes import InputShapes, roles_of

_TO_TORCH = "torch-onnx-to-torch-backend-pipeline"


def emit(
    source: Path,
    dims: Mapping[str, int],
    options: Options,
    dialect: str | None,
    output: Path,
    progress: Callable[[str], object] = lambda step: None,
) -> Emitted:
    target, folder = target_or_this_cpu(options.target), Folder(output)
    whole = None if dialect is None else WholeModel(dialect)
    progress("reading the model")
    model = (file := rewrite.load_inlined(source)).model
    notes = _fix_sizes(model, dims) if dims or not whole else []

    progress("finding patterns")
    kind = OnnxHost if target.kernels == "cpu" and not whole else ExportHost
    edit, report = rewrite.graft(model, target, options, kind)
    report.notes.extend(notes)
    report.files.update(file.files)
    if not whole:
        return write_kernels(_calls_of(edit.hosts), target, report, folder, progress)

    progress("writing MLIR")
    names = set()
    for op, node in (graft for host in edit.hosts for graft in host.grafts.items()):
        node.op_type = whole.name_for(op)
        node.attributes.clear()
        names.add(node.op_type)
    edit.state_types()
    model.functions.clear()

    def placeholder(op: Any) -> tuple[str, list[Any], list[Any]] | None:
        name = op.attributes["name"].value.removeprefix("onnx.")
        return (name, list(op.operands), list(op.results)) if name in names else None

    return whole.write(_imported(model, whole), placeholder, _TO_TORCH, report, folder)


def _fix_sizes(model: ir.Model, dims: Mapping[str, int]) -> list[str]:
    """An axis with no size gets the least that is usual. Returns a note on what was fixed."""
    inputs = [v for v in model.graph.inputs if not v.is_initializer() and v.shape is not None]
    shapes = InputShapes(inputs, roles_of(inputs, model), {}, dims, {}, smallest=True)
    for value in inputs:
        value.shape = ir.Shape(shapes.of(value))
    sizes = ", ".join(f"{name} = {size}" for name, size in shapes.sizes.items())
    return [f"It is for these sizes: {sizes}."] if sizes else []


def _calls_of(hosts: list[OnnxHost]) -> Iterator[tuple[Call | None, Site]]:
    for host in hosts:
        for op in host.grafts:
            stored = Signature.of(op).op()
            is_fixed = all(static_size(type_of(value).shape) for value in stored.operands)
            call = Call.of(op, views_of(stored), stored.attrs) if is_fixed else None
            yield call, site_of(op, host, str)


def _imported(model: ir.Model, whole: WholeModel) -> Any:
    importer = require("torch_mlir.extras.onnx_importer")
    ir.external_data.load_to_model(model)
    proto: onnx.ModelProto = ir.serde.serialize_model(model)
    try:
        info = importer.ModelInfo(proto)
        module = info.create_module(context=whole.context)
        importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    except importer.OnnxImportError as error:
        raise ValueError(f"torch-mlir cannot import this model: {error!s:.400}") from None
    return module
