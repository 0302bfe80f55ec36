"""The type of every value of a model.

A shape follows from those of the model's inputs, which onnxruntime enforces, and from constants.
What the file states of any other value may be stale, and gives only its type and a size's label.
Inference writes to the values that it runs on, so it runs on shadow copies of the model's own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from opgraft.hosts.onnx.dims import Dims, Size
from opgraft.hosts.onnx.nodes import attribute, constant_tensor, dtype_name, kind_of, subgraphs
from opgraft.hosts.onnx.proofs import Proofs, constant
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.ir.types import TensorType, UnknownType

_Given = Mapping[str, ir.Attr]
"""The attributes of the function call that a graph is inside."""
_RANK = -1


class Shapes:
    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        context = ShapeInferenceContext(model.opset_imports, policy="override")
        self._dims = Dims(context)
        self._proofs = Proofs(context, self._dims, model.graph)
        self._shadows: dict[ir.Value, ir.Value] = {}
        self._varying: dict[ir.Value, set[int]] = {}
        """For a loop-carried value, the axes that an iteration may change, or `_RANK`."""
        self.as_declared = self._dims.as_declared
        inputs = [*map(self._declared, model.graph.inputs)]
        self._walk(model.graph, inputs, {})
        if self._proofs.reshapes.knows_more:
            self._varying.clear()
            self._walk(model.graph, inputs, {})

    def type_of(self, value: ir.Value) -> TensorType | UnknownType:
        shadow = self._shadow(value)
        is_tensor = isinstance(shadow.type, ir.TensorType)
        if shadow.shape is None or shadow.dtype is None or not is_tensor:
            return UnknownType()
        return TensorType.of([*map(self._dims.name, shadow.shape)], dtype_name(shadow.dtype))

    def dtype_of(self, value: ir.Value) -> ir.DataType | None:
        return self._shadow(value).dtype

    def sizes_of(self, value: ir.Value | None) -> list[Size] | None:
        """Its shape, in symbols that are the same only where the sizes are."""
        shape = None if value is None else self._shadow(value).shape
        return None if shape is None else list(shape)

    def integers(self, value: ir.Value | None) -> list[int] | None:
        return None if value is None else self._proofs.integers(self._shadow(value))

    def elements(self, value: ir.Value) -> list[Size | None] | None:
        """Of a short integer tensor, in the symbols of `sizes_of`."""
        return self._proofs.elements(self._shadow(value))

    def names_explain(self, source: ir.Value, result: ir.Value) -> bool:
        """Whether their types say all that a reshape from one to the other does."""
        return self._dims.names_explain(self.sizes_of(source) or (), self.sizes_of(result) or ())

    def share_sizes(self, values: Sequence[ir.Value]) -> bool:
        """Whether the sizes of one name in their types are equal, and not just compatible."""
        seen: dict[object, list[Size]] = {}
        for sizes in (self.sizes_of(value) or [] for value in values):
            for name in {*map(self._dims.name, sizes)}:
                own = [*dict.fromkeys(size for size in sizes if self._dims.name(size) == name)]
                if seen.setdefault(name, own) != own:
                    return False
        return True

    def holds_rows_of(self, value: ir.Value, other: ir.Value) -> bool:
        """Whether its axes before the last stay as they are when the two broadcast."""
        own, theirs = self.sizes_of(value), self.sizes_of(other)
        if own is None or theirs is None:
            return False
        pairs = zip(own[-2::-1], theirs[-2::-1], strict=False)
        return all(self._dims.broadcast(pair) == pair[0] for pair in pairs)

    def add(self, node: ir.Node) -> None:
        """Learn of a node that was inserted later."""
        if node.domain != DOMAIN:
            self._infer(node, {})

    def trust_declared(self, value: ir.Value) -> None:
        """For a value whose shape we have declared ourselves."""
        self._shadows[value] = self._declared(value)

    def alias(self, value: ir.Value, like: ir.Value) -> None:
        self._shadows[value] = self._shadow(like)

    def _shadow(self, value: ir.Value) -> ir.Value:
        if value not in self._shadows:
            tensor = constant_tensor(value)
            self._shadows[value] = ir.Value(type=value.type) if tensor is None else constant(tensor)
        return self._shadows[value]

    def _declared(self, value: ir.Value) -> ir.Value:
        shadow = ir.Value(name=value.name, type=value.type)
        if value.shape is not None:
            shadow.shape = ir.Shape([*map(self._dims.declared, value.shape)])
        return shadow

    def _walk(self, graph: ir.Graph, inputs: Sequence[ir.Value], given: _Given) -> list[ir.Value]:
        self._shadows.update(zip(graph.inputs, inputs, strict=False))
        for node in graph:
            self._infer(node, given)
        return [self._shadow(value) for value in graph.outputs]

    def _infer(self, node: ir.Node, given: _Given) -> None:
        inputs = [None if value is None else self._shadow(value) for value in node.inputs]
        attrs = _resolved(node, given)
        shadow = ir.Node(node.domain, node.op_type, inputs, attrs, num_outputs=len(node.outputs))
        results: Sequence[ir.Value] = shadow.outputs
        if function := self._functions.get(node.op_identifier()):
            arguments = [value or ir.Value() for value in inputs]
            results = self._walk(
                function.graph, arguments, {**function.attributes, **shadow.attributes}
            )
        elif list(subgraphs(node)):
            results = self._control_flow(shadow, given)
        elif kind_of(node) == "Constant" and (tensor := constant_tensor(shadow.outputs[0])):
            results = [constant(tensor)]
        else:
            self._proofs.infer(shadow, node)
        for value, result in zip(node.outputs, results, strict=False):
            self._shadows[value], result.type = result, result.type or value.type
            if result.shape and value.shape and len(result.shape) == len(value.shape):
                for size, stated in zip(result.shape, value.shape, strict=True):
                    self._dims.label(size, stated)

    def _control_flow(self, node: ir.Node, given: _Given) -> Sequence[ir.Value]:
        graphs, kind = list(subgraphs(node)), kind_of(node)
        inputs = [value or ir.Value() for value in node.inputs]
        if kind == "If" and len(graphs) == 2:
            branches = [self._walk(graph, [], given) for graph in graphs]
            pairs = zip(*branches, strict=False)
            return [self._without(a, _differences(a, b)) for a, b in pairs]
        if kind == "Loop":
            counters = [*map(self._declared, graphs[0].inputs[:2])]
            return self._loop(graphs[0], (counters, inputs[2:], []), given)
        if kind == "Scan" and (count := attribute(node, "num_scan_inputs")):
            axes = attribute(node, "scan_input_axes", [0] * count)
            rows = [_row_of(*pair) for pair in zip(inputs[-count:], axes, strict=False)]
            return self._loop(graphs[0], ([], inputs[:-count], rows), given)
        for graph in graphs:  # Nothing is grafted there, so these shapes only serve the report.
            self._walk(graph, [*map(self._declared, graph.inputs)], given)
        return node.outputs

    def _loop(
        self, body: ir.Graph, inputs: tuple[Sequence[ir.Value], ...], given: _Given
    ) -> list[ir.Value]:
        """A carried value keeps a size only if an iteration that starts with it also ends with it.

        What varies is remembered, or each level of nested loops would double the time.
        """
        counters, firsts, rows = inputs
        own = body.inputs[len(counters) : len(counters) + len(firsts)]
        varying = [self._varying.setdefault(value, set()) for value in own]
        while True:
            known = sum(map(len, varying))
            carried = [*map(self._without, firsts, varying)]
            after = self._walk(body, [*counters, *carried, *rows], given)[bool(counters) :]
            for axes, first, last in zip(varying, carried, after, strict=False):
                axes |= _differences(first, last)
            if known == sum(map(len, varying)):
                break
        # With no iteration at all, onnxruntime invents the shape of a scan output.
        stacked = [ir.Value(type=value.type) for value in after[len(carried) :]]
        for value, row, stated in zip(stacked[::-1], after[::-1], body.outputs[::-1], strict=False):
            if row.shape is not None and len(stated.shape or row.shape) == len(row.shape):
                value.shape = ir.Shape([self._dims.fresh() for _ in range(len(row.shape) + 1)])
        return [*map(self._without, firsts, varying), *stacked]

    def _without(self, value: ir.Value, axes: set[int]) -> ir.Value:
        """Without what is known of its elements, and with new symbols along `axes`."""
        if value.shape is None or _RANK in axes:
            return ir.Value(type=value.type)
        sizes = [self._dims.fresh() if a in axes else size for a, size in enumerate(value.shape)]
        return ir.Value(type=value.type, shape=ir.Shape(sizes))


def _differences(first: ir.Value, second: ir.Value) -> set[int]:
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return {_RANK}
    return {axis for axis, size in enumerate(first.shape) if size != second.shape[axis]}


def _row_of(value: ir.Value, axis: int) -> ir.Value:
    if not value.shape:
        return ir.Value(type=value.type)
    sizes = [size for other, size in enumerate(value.shape) if other != axis % len(value.shape)]
    return ir.Value(type=value.type, shape=ir.Shape(sizes))


def _resolved(node: ir.Node, given: _Given) -> list[ir.Attr]:
    """Its attributes, with the caller's values in place of references."""
    found = (
        (a, given.get(a.ref_attr_name) if a.ref_attr_name else a) for a in node.attributes.values()
    )
    return [
        ir.Attr(own.name, own.type, source.value)
        for own, source in found
        if source is not None and source.value is not None
    ]
