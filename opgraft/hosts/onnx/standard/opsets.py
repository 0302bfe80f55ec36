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

from opgraft.hosts.onnx.cleanup import take_over
from opgraft.hosts.onnx.nodes import Names, nodes_within, static_shape, subgraphs
from opgraft.hosts.onnx.shapes import Shapes

_OPEN = 2**31 - 1
_ONLY_GAINED_TYPES = frozenset(
    "Constant ConstantOfShape Cast CastLike Reshape Transpose Shape Identity Concat Gather Slice "  # noqa: SIM905
    "Expand Add Sub Mul Div Pow Neg Sqrt Where Equal MatMul Gemm Conv".split()
)


def upgrade(model: ir.Model, opset: int, shapes: Shapes, names: Names) -> list[str]:
    """Returns notes for the report."""
    notes = [f"The opset rises from {model.opset_imports['']} to {opset}."]
    lost = set()
    for owner in (model.graph, *(function.graph for function in model.functions.values())):
        old = owner.opset_imports.get("", opset)
        for node in nodes_within(owner):
            if _has_changed(node, old, opset):
                if _runs_on_cpu(node.op_type, old) and not _runs_on_cpu(node.op_type, opset):
                    lost.add(node.op_type)
                converted = _converted(node, old, opset, shapes, sized=owner is model.graph)
                _replace(node, converted, names)
        owner.opset_imports[""] = opset
    if lost:
        notes.append(
            f"This onnxruntime will not load the file on a CPU: in opset {opset} it has no "
            f"{', '.join(sorted(lost))}."
        )
    return notes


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


def _has_changed(node: ir.Node, old: int, new: int) -> bool:
    if node.domain or node.op_type in _ONLY_GAINED_TYPES or list(subgraphs(node)):
        return False
    known = onnx.defs.has(node.op_type, old)
    return known and onnx.defs.get_schema(node.op_type, new).since_version > old


def _converted(node: ir.Node, old: int, new: int, shapes: Shapes, sized: bool) -> ir.Graph:
    """A graph of that one node, whose inputs stand for those of the node that are given.

    A function's values are not `sized`: each call has shapes of its own.
    """

    def twin(value: ir.Value, name: str) -> ir.Value:
        sizes = shapes.sizes_of(value) if sized else None
        type_ = ir.TensorType(shapes.dtype_of(value) or ir.DataType.FLOAT)
        return ir.Value(name=name, type=type_, shape=None if sizes is None else static_shape(sizes))

    inputs = [None if v is None else twin(v, f"in{i}") for i, v in enumerate(node.inputs)]
    outputs = [twin(value, f"out{i}" if value.name else "") for i, value in enumerate(node.outputs)]
    alone = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=outputs)
    graph = ir.Graph(
        [value for value in inputs if value is not None],
        [value for value in outputs if value.name],
        nodes=[alone],
        opset_imports={"": old},
        name="node",
    )
    try:
        if any(attr.is_ref() for attr in node.attributes.values()):
            raise RuntimeError("a function's caller gives its attributes")
        proto = onnx.version_converter.convert_version(
            ir.to_proto(ir.Model(graph, ir_version=10)), new
        )
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(
            f"standard ops need opset {new}, and the {node.op_type} node {node.name!r} cannot be "
            f"raised to it from {old}: {str(error).split('failed: ')[-1]}"
        ) from None
    return ir.serde.deserialize_graph(proto.graph)


def _replace(node: ir.Node, converted: ir.Graph, names: Names) -> None:
    graph = node.graph
    assert graph is not None
    values = dict(zip(converted.inputs, (v for v in node.inputs if v is not None), strict=True))
    for constant in converted.initializers.values():
        added = ir.node(
            "Constant", [], {"value": constant.const_value}, name=names.fresh("opgraft_Constant")
        )
        added.outputs[0].name = names.fresh(f"{added.name}_out")
        values[constant] = added.outputs[0]
        graph.insert_before(node, added)
    for step in converted:
        inputs = [None if value is None else values[value] for value in step.inputs]
        added = ir.Node(
            "", step.op_type, inputs, step.attributes.values(), num_outputs=len(step.outputs)
        )
        graph.insert_before(node, added)
        is_heir = step.op_type == node.op_type
        added.name = node.name if is_heir else names.fresh(f"opgraft_{step.op_type}")
        added.doc_string = node.doc_string
        added.metadata_props.update(node.metadata_props)
        for theirs, ours in zip(step.outputs, added.outputs, strict=True):
            ours.name = names.fresh(f"opgraft_{step.op_type}_out") if theirs.name else ""
            values[theirs] = ours
    for old, result in zip([v for v in node.outputs if v.name], converted.outputs, strict=True):
        take_over(old, values[result])
    graph.remove(node, safe=True)
