"""Some nodes of a model, to run or to save on their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from opgraft.hosts.onnx.nodes import reads, subgraphs
from opgraft.verify.onnx.interpreter import Interpreter, RunValue


def values_in(graphs: Sequence[ir.Graph]) -> dict[str, ir.Value]:
    """Those in scope in the last graph, in the order in which they are computed."""
    found: dict[str, ir.Value] = {}
    for graph, inner in zip(graphs, [*graphs[1:], None], strict=True):
        found |= {str(v.name): v for v in (*graph.initializers.values(), *graph.inputs)}
        for node in graph:
            if any(body is inner for body in subgraphs(node)):
                break
            found |= {value.name: value for value in node.outputs if value.name}
    return found


def reads_of(values: dict[str, ir.Value]) -> dict[str, list[str]]:
    nodes = ((name, value.producer()) for name, value in values.items())
    return {name: [str(v.name) for v in reads(node)] for name, node in nodes if node is not None}


@dataclass(frozen=True)
class Submodel:
    interpreter: Interpreter
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    results: list[ir.Value]

    @classmethod
    def of(
        cls,
        interpreter: Interpreter,
        values: Mapping[str, ir.Value],
        computed: Sequence[str],
        inputs: Sequence[str],
        results: Sequence[str],
    ) -> Submodel:
        """`computed` are in the order in which they are."""
        makers = (values[name].producer() for name in computed)
        nodes = [node for node in dict.fromkeys(makers) if node is not None]
        given = [values.get(name) or ir.Value(name=name) for name in inputs]
        return cls(interpreter, nodes, given, [values[name] for name in results])

    def run(self, inputs: Sequence[Any], **settings: Any) -> list[Any]:
        """`settings` are the interpreter's."""
        values = {value: RunValue(a, True) for value, a in zip(self.inputs, inputs, strict=True)}
        interpreter = self.interpreter.but(wide_constants=True, **settings)
        return [held.array for held in interpreter.compute(self.nodes, values, self.results)]

    def as_model(self, feeds: Mapping[str, Any]) -> onnx.ModelProto:
        """With its own weights alone."""
        model = self.interpreter.model
        computed = {value.name for node in self.nodes for value in node.outputs}
        read = dict.fromkeys(value for node in self.nodes for value in reads(node))
        graph = helper.make_graph(
            [ir.serde.serialize_node(node) for node in self.nodes],
            "site",
            [
                helper.make_tensor_value_info(name, ir.DataType.from_numpy(a.dtype), a.shape)
                for name, a in feeds.items()
                if name not in computed
            ],
            [onnx.ValueInfoProto(name=value.name) for value in self.results],
            [
                numpy_helper.from_array(value.const_value.numpy(), value.name)
                for value in read
                if value.is_initializer() and value.const_value is not None
            ],
        )
        called = {node.op_identifier() for node in self.nodes}
        functions = [f for id_, f in model.functions.items() if id_ in called]
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*pair) for pair in model.opset_imports.items()],
            ir_version=model.ir_version,
            functions=[ir.serde.serialize_function(function) for function in functions],
        )
