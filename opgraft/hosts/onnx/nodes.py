"""Queries on nodes, values and graphs, unique names, and a node's place in the source."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import PureWindowsPath
from typing import Any, cast

import onnx_ir as ir

from opgraft.ir.host import Location
from opgraft.ir.types import ELEMENT_TYPES

ONNX_DTYPES = {name: ir.DataType[type_.onnx] for name, type_ in ELEMENT_TYPES.items()}
_NAMES = {dtype: name for name, dtype in ONNX_DTYPES.items()}
CONTRIB = "com.microsoft"
VIEWS = ("Transpose", "Cast", "Identity", "Reshape")
"""The nodes that exporters put between a weight and its matmul."""
_FLAGS = ("keepdims", "noop_with_empty_axes", "allowzero", "ceil_mode", "interleaved")
_QUOTED = re.compile(r"'([^']*)'")
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in ', re.MULTILINE)


def dtype_name(dtype: ir.DataType) -> str:
    return _NAMES.get(dtype, dtype.name.lower())


def static_shape(sizes: Iterable[object]) -> ir.Shape:
    """With no name for a dynamic size."""
    return ir.Shape([size if isinstance(size, int) else None for size in sizes])


def kind_of(node: ir.Node | None) -> str:
    """The op's name, after its domain unless that is the default one."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    if node.name or not node.outputs:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that gives {node.outputs[0].name!r}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def has_plain_flags(node: ir.Node) -> bool:
    """onnxruntime takes a 2 for true in some ops, and for false in others."""
    return all(attribute(node, name, 0) in (0, 1) for name in _FLAGS)


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH and not attr.is_ref():
            yield attr.value
        elif attr.type == ir.AttributeType.GRAPHS and not attr.is_ref():
            yield from attr.value


def innermost_first(graph: ir.Graph) -> Iterator[ir.Graph]:
    for inner in [inner for node in graph for inner in subgraphs(node)]:
        yield from innermost_first(inner)
    yield graph


def nodes_within(graph: ir.Graph) -> list[ir.Node]:
    """Unlike onnx-ir's `all_nodes`, it passes over a graph that a function's caller gives."""
    return [node for inner in innermost_first(graph) for node in inner]


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """Those of its functions too."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from innermost_first(graph)


def all_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for graph in all_graphs(model) for node in graph]


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the outer values that its subgraphs read by name."""
    found = dict.fromkeys(value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        read = [*(value for inner in graph for value in reads(inner)), *graph.outputs]
        found |= dict.fromkeys(value for value in read if graph_of(value) is not graph)
    return list(found)


def graph_of(value: ir.Value) -> Any:
    """The graph that defines it."""
    producer = value.producer()
    return value.graph if producer is None else producer.graph


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """An initializer that is also an input is only a default, and so no constant."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node and kind_of(node) == "Constant" and "value" in node.attributes:
        # The library would give this tensor a name, and so change the model.
        return cast(ir.TensorProtocol | None, attribute(node, "value"))
    return ir.convenience.get_const_tensor(value)


class Names:
    """Hands out names that no value or node of a model has, in any scope."""

    def __init__(self, model: ir.Model | None = None) -> None:
        self._taken: set[str | None] = set()
        self._count = 0
        for graph in model.graphs() if model else ():
            values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
            self._taken.update(graph.initializers, (named.name for named in (*values, *graph)))

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._count += 1
            name = f"{hint}_{self._count}"
        self._taken.add(name)
        return name


def locate(node: ir.Node | None, value_name: str) -> Location:
    if node is None:
        return Location(value_name)
    return Location(_module_path(node) or node.name or value_name, _source_line(node))


def _module_path(node: ir.Node) -> str:
    """The dynamo exporter lists the scopes. The legacy one names a node `/layers.0/up/MatMul`."""
    if scopes := _QUOTED.findall(node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))[:-1]:
        return str(scopes[-1])
    name = node.name or ""
    return ".".join(name.split("/")[1:-1]) if name.startswith("/") else ""


def _source_line(node: ir.Node) -> str:
    """The innermost frame outside torch. The file may have been exported on any system."""
    trace = node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
    frames = [(PureWindowsPath(file), line) for file, line in _FRAME.findall(trace)]
    outside = [frame for frame in frames if "torch" not in frame[0].parts]
    return next((f"{file.name}:{line}" for file, line in reversed(outside or frames)), "")
