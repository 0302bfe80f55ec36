"""One graph of a model, with what all of the model's graphs share."""

from __future__ import annotations

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.nodes import Names
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.weights import View, Weights, view_of
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir.types import Shape


class Scope:
    def __init__(
        self, model: ir.Model, graph: ir.Graph, shapes: Shapes, weights: Weights, names: Names
    ) -> None:
        self.model, self.graph, self.shapes, self.weights = model, graph, shapes, weights
        self.writer = Writer(model.opset_imports.get("", 0), names, self._append)
        self.closed_by: str | None = None
        """The op whose body it lies in, if we do not know how that runs it."""
        self.added: list[ir.Node] = []
        self.values: dict[str, ir.Value] = {}
        """By host id."""
        self.imported_shapes: dict[str, Shape] = {}
        """By host id, as they were before any graft."""

    def shape_of(self, id_: str) -> Shape:
        return self.imported_shapes[id_]

    def view_of(self, value: SSAValue) -> View | None:
        return view_of(value, self.values)

    def _append(self, node: ir.Node) -> None:
        self.graph.append(node)
        self.shapes.add(node)
        self.added.append(node)
