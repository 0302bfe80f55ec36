"""Takes from a grafted model the shapes that it states and that nothing proves.

onnxruntime's optimiser and memory planner believe them. A stale one that did the source no harm
could meet our nodes, for which it infers nothing, or their function bodies.
"""

from __future__ import annotations

import onnx_ir as ir

from opgraft.hosts.onnx.cleanup import take_over
from opgraft.hosts.onnx.dims import Size, Sizes
from opgraft.hosts.onnx.nodes import Names, innermost_first, static_shape
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.writer import Writer


def keep_only_proved(model: ir.Model, shapes: Shapes, names: Names) -> None:
    claims = _Claims(model, shapes)
    for graph in innermost_first(model.graph):
        inputs = graph.inputs if graph is not model.graph else ()
        for value in [*inputs, *(value for node in graph for value in node.outputs)]:
            if value.shape is None or not isinstance(value.type, ir.TensorType):
                continue
            if not value.is_graph_output():
                value.shape = claims.proved_part(value)
            elif value.uses() and value.producer() and not claims.holds(value):
                writer = Writer(model.opset_imports.get("", 0), names, graph.append)
                _set_apart(value, writer, shapes.sizes_of(value))


class _Claims:
    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self._shapes = shapes
        self._named: dict[str, object] = {}
        """For each name of a dynamic size, what it stood for where it was first seen."""
        for value in model.graph.inputs:
            self.proved_part(value)

    def holds(self, value: ir.Value) -> bool:
        """Whether its stated rank and static sizes are proved."""
        sizes, stated = self._shapes.sizes_of(value), [*(value.shape or ())]
        if sizes is None or len(sizes) != len(stated):
            return False
        pairs = zip(sizes, stated, strict=True)
        return all(size == said for size, said in pairs if isinstance(said, int) and said >= 0)

    def proved_part(self, value: ir.Value) -> ir.Shape | None:
        sizes, stated = self._shapes.sizes_of(value), [*(value.shape or ())]
        if sizes is None or len(sizes) != len(stated):
            return None if sizes is None else static_shape(sizes)
        kept = [*map(self._kept, sizes, stated)]
        return value.shape if kept == stated else ir.Shape(kept)

    def _kept(self, size: Size, said: Size) -> Size:
        """onnxruntime takes sizes of one name to be equal, and lets them share memory."""
        if isinstance(size, int):
            return size
        if isinstance(said, ir.SymbolicDim) and said.value:
            meaning = self._shapes.as_declared(size)
            if self._named.setdefault(said.value, meaning) == meaning:
                return said
        return ir.SymbolicDim(None)


def _set_apart(output: ir.Value, writer: Writer, sizes: Sizes | None) -> None:
    """An output keeps what it states, and the nodes that read it get a value that does not."""
    copy = writer.node("Identity", output)
    take_over(output, copy)
    for node, index in list(copy.uses()):
        node.replace_input_with(index, output)
    output.shape = None if sizes is None else static_shape(sizes)
