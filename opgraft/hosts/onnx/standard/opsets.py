"""Raises a model's opset, a node at a time.

Given a whole model, onnx's converter would read every weight, refuse functions and other domains,
and drop the nodes' metadata.
"""

from __future__ import annotations

import functools
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from opgraft.hosts.onnx.cleanup import replace_value
from opgraft.hosts.onnx.functions import Identifiers, in_use, with_callers
from opgraft.hosts.onnx.nodes import Names, attribute, describe, nodes_within, static_shape
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.writer import Writer

_OPEN = 2**31 - 1
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()  # noqa: SIM905
_LAST_CHANGE = {
    **{f"Reduce{name}": 18 for name in _REDUCTIONS},
    **dict.fromkeys(("Hardmax", "LogSoftmax", "ReduceSum", "Softmax", "Squeeze", "Unsqueeze"), 13),
    "BatchNormalization": 14,
    "DFT": 20,
    "Dropout": 12,
    "GridSample": 20,
    "GroupNormalization": 21,
    "RoiAlign": 16,
    "Split": 18,
}
"""From opset 11 to 23, every other op has only gained types, optional inputs and attributes."""


def needs_conversion(node: ir.Node, old: int) -> bool:
    if node.op_type == "BatchNormalization" and len(node.outputs) == 1:
        return False
    return not node.domain and old < _LAST_CHANGE.get(node.op_type, 0)


def upgrade(model: ir.Model, opset: int, shapes: Shapes, names: Names) -> str:
    """Returns a note for the report. Raises `ValueError` for a node that cannot follow."""
    note = f"The opset rises from {model.opset_imports['']} to {opset}."
    used = [model.functions[id_].graph for id_ in in_use(model)]
    for owner in (model.graph, *(function.graph for function in model.functions.values())):
        old, runs = owner.opset_imports.get("", opset), owner is model.graph or owner in used
        for node in nodes_within(owner):
            try:
                _upgrade_node(node, old, opset, shapes if owner is model.graph else None, names)
            except (RuntimeError, onnx.version_converter.ConvertError) as error:
                if not runs:
                    continue
                raise ValueError(
                    f"standard ops need opset {opset}, and {describe(node)} cannot be raised to "
                    f"it from {old}: {str(error).split('failed: ')[-1]}"
                ) from None
        owner.opset_imports[""] = opset
    return note


def _upgrade_node(node: ir.Node, old: int, new: int, shapes: Shapes | None, names: Names) -> None:
    """A function's values have no `shapes`: each call has its own."""
    if node.domain or not onnx.defs.has(node.op_type, old):
        return
    if _runs_on_cpu(node.op_type, old) and not _runs_on_cpu(node.op_type, new):
        raise RuntimeError("this onnxruntime would no longer load it on a CPU")
    if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise RuntimeError("its coordinate_transformation_mode is gone from there")
    if not needs_conversion(node, old):
        return
    if any(attr.is_ref() for attr in node.attributes.values()):
        raise RuntimeError("a function's caller gives its attributes")
    if node.op_type == "Dropout" and any(m.uses() or m.is_graph_output() for m in node.outputs[1:]):
        raise RuntimeError("onnxruntime would turn its mask from false to true")
    graph = node.graph
    assert graph is not None
    writer = Writer(new, names, lambda added: graph.insert_before(node, added))
    if node.op_type == "GroupNormalization":
        _for_each_channel(node, writer)
    elif node.op_type.endswith("max"):
        _over_flattened_axes(node, writer, shapes)
    else:
        _replace(node, _converted(node, old, new, shapes), writer)


def _for_each_channel(node: ir.Node, writer: Writer) -> None:
    """Its scale and bias had a value for each group."""
    x, *parameters = (value for value in node.inputs if value is not None)
    channels = writer.vector([(x, 1)])
    each = writer.node("Div", channels, writer.integers([attribute(node, "num_groups")]))
    for index, value in enumerate(parameters, start=1):
        column = writer.node("Reshape", value, writer.integers([-1, 1]))
        rows = writer.node("Expand", column, each)
        node.replace_input_with(index, writer.node("Reshape", rows, writer.integers([-1])))


def _over_flattened_axes(node: ir.Node, writer: Writer, shapes: Shapes | None) -> None:
    """A softmax took all axes from `axis` on together. The converter gets some of these wrong."""
    (x,), (result,), axis = node.inputs, node.outputs, attribute(node, "axis", 1)
    assert x is not None and node.graph is not None
    node.attributes["axis"] = ir.AttrInt64("axis", -1)
    if axis in (-1, len((shapes and shapes.sizes_of(x)) or ()) - 1):
        return
    node.replace_input_with(0, writer.node("Flatten", x, axis=axis))
    after = Writer(writer.opset, writer.names, node.graph.append)
    shaped = after.nodes("Reshape", [result, after.node("Shape", x)], 1, "", allowzero=1)
    replace_value(result, shaped.outputs[0])
    shaped.replace_input_with(0, result)
    result.shape = None


@functools.cache
def _runs_on_cpu(op_type: str, opset: int) -> bool:
    schema: Any = onnx.defs.get_schema(op_type, opset)
    ranges = (
        kernel.version_range
        for kernel in get_all_opkernel_def()
        if (kernel.op_name, kernel.domain, kernel.provider) == (op_type, "", "CPUExecutionProvider")
    )
    since = schema.since_version
    has_body = schema.has_function or schema.has_context_dependent_function
    # An open range holds only the version that it starts with.
    return has_body or any(
        since == first or first < since <= last < _OPEN for first, last in ranges
    )


def _converted(node: ir.Node, old: int, new: int, shapes: Shapes | None) -> ir.Graph:
    """A graph of that one node, whose inputs stand for those of the node that are given."""

    def graph_input(value: ir.Value, name: str) -> ir.Value:
        sizes, dtype = (shapes.sizes_of(value), shapes.dtype_of(value)) if shapes else (None, None)
        type_ = ir.TensorType(dtype or ir.DataType.FLOAT)
        return ir.Value(name=name, type=type_, shape=None if sizes is None else static_shape(sizes))

    inputs = [None if v is None else graph_input(v, f"in{i}") for i, v in enumerate(node.inputs)]
    outputs = [
        ir.Value(name=f"out{i}" if value.name else "") for i, value in enumerate(node.outputs)
    ]
    alone = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs)
    graph = ir.Graph(
        [value for value in inputs if value is not None],
        [value for value in outputs if value.name],
        nodes=[alone],
        opset_imports={"": old},
        name="node",
    )
    proto = onnx.version_converter.convert_version(ir.to_proto(ir.Model(graph, ir_version=10)), new)
    return ir.serde.deserialize_graph(proto.graph)


def _replace(node: ir.Node, converted: ir.Graph, writer: Writer) -> None:
    graph, names = node.graph, writer.names
    assert graph is not None
    values = dict(zip(converted.inputs, (v for v in node.inputs if v is not None), strict=True))
    for constant in converted.initializers.values():
        values[constant] = writer.node("Constant", value=constant.const_value)
    for step in converted:
        inputs = [None if value is None else values[value] for value in step.inputs]
        added = ir.Node(
            "", step.op_type, inputs, step.attributes.values(), num_outputs=len(step.outputs)
        )
        graph.insert_before(node, added)
        is_same_op = step.op_type == node.op_type
        added.name = node.name if is_same_op else names.fresh(f"opgraft_{step.op_type}")
        added.doc_string = node.doc_string
        added.metadata_props.update(node.metadata_props)
        for theirs, ours in zip(step.outputs, added.outputs, strict=True):
            ours.name = names.fresh(f"opgraft_{step.op_type}_out") if theirs.name else ""
            values[theirs] = ours
    for old, result in zip([v for v in node.outputs if v.name], converted.outputs, strict=True):
        replace_value(old, values[result])
    graph.remove(node, safe=True)


def to_be_inlined(model: ir.Model) -> Identifiers:
    """The functions with a node that can be raised only once its caller's attributes are in it."""
    return with_callers(
        model,
        {
            id_
            for id_, function in model.functions.items()
            for node in nodes_within(function.graph)
            if needs_conversion(node, function.opset_imports.get("", _OPEN))
            and any(attr.is_ref() for attr in node.attributes.values())
        },
    )
