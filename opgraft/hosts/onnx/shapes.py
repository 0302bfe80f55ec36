"""The type of every value of a model.

Inference writes to the values that it runs on, so each has a twin, and the model stays as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from opgraft.hosts.onnx.dims import SYMBOL, Dims, Size
from opgraft.hosts.onnx.nodes import constant_tensor, dtype_name, kind_of, subgraphs
from opgraft.hosts.onnx.proofs import Proofs
from opgraft.ir.types import TensorType, UnknownType

_LONGEST_CONSTANT = 1024


class Shapes:
    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._context = ShapeInferenceContext(model.opset_imports, policy="override")
        self._dims = Dims(self._context)
        self._proofs = Proofs(self._context, self._dims)
        self._twins: dict[ir.Value, ir.Value] = {}
        inputs = [self._declared(value) for value in model.graph.inputs]
        self._free = {symbol for value in inputs for symbol in self._symbols(value)}
        self._is_stale = False
        """Whether the file states a static size that is sure to follow the inputs'."""
        self._walk(model.graph, inputs, {})
        if self._is_stale:
            self._walk(model.graph, inputs, {})  # Some of its sizes may have been believed by then.

    def type_of(self, value: ir.Value) -> TensorType | UnknownType:
        twin = self._twin(value)
        if twin.shape is None or twin.dtype is None or not isinstance(twin.type, ir.TensorType):
            return UnknownType()
        return TensorType.of([*map(self._dims.name, twin.shape)], dtype_name(twin.dtype))

    def dtype_of(self, value: ir.Value) -> ir.DataType | None:
        return self._twin(value).dtype

    def sizes_of(self, value: ir.Value) -> list[Size] | None:
        """Its shape, in symbols that are the same only where the sizes are."""
        shape = self._twin(value).shape
        return None if shape is None else list(shape)

    def integers(self, value: ir.Value | None) -> list[int] | None:
        return None if value is None else self._proofs.integers(self._twin(value))

    def names_explain(self, source: ir.Value, result: ir.Value) -> bool:
        """Whether their types say all that a reshape from one to the other does."""
        return self._dims.names_explain(self.sizes_of(source) or (), self.sizes_of(result) or ())

    def share_sizes(self, values: Sequence[ir.Value]) -> bool:
        """Whether the sizes that have one name in all of their types are equal, not just alike."""
        seen: dict[object, list[Size]] = {}
        for sizes in (self.sizes_of(value) or [] for value in values):
            for name in {*map(self._dims.name, sizes)}:
                own = [*dict.fromkeys(size for size in sizes if self._dims.name(size) == name)]
                if seen.setdefault(name, own) != own:
                    return False
        return True

    def add(self, node: ir.Node) -> None:
        """Learn of a node that was inserted later."""
        self._infer(node, {})

    def alias(self, value: ir.Value, like: ir.Value) -> None:
        self._twins[value] = self._twin(like)

    def _twin(self, value: ir.Value) -> ir.Value:
        if value not in self._twins:
            tensor = constant_tensor(value)
            self._twins[value] = self._declared(value) if tensor is None else _constant(tensor)
        return self._twins[value]

    def _declared(self, value: ir.Value) -> ir.Value:
        twin = ir.Value(name=value.name, type=value.type)
        if value.shape is not None:
            twin.shape = ir.Shape([*map(self._dims.declared, value.shape)])
        return twin

    def _walk(
        self, graph: ir.Graph, inputs: Sequence[ir.Value], given: Mapping[str, ir.Attr]
    ) -> list[ir.Value]:
        """`given` holds the attributes of the function call that it is inside."""
        self._twins.update(zip(graph.inputs, inputs, strict=False))
        for node in graph:
            self._infer(node, given)
        return [self._twin(value) for value in graph.outputs]

    def _infer(self, node: ir.Node, given: Mapping[str, ir.Attr]) -> None:
        inputs = [None if value is None else self._twin(value) for value in node.inputs]
        attributes = _resolved(node, given)
        twin = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
        results: Sequence[ir.Value] = twin.outputs
        if function := self._functions.get(node.op_identifier()):
            arguments = [value or ir.Value() for value in inputs]
            results = self._walk(
                function.graph, arguments, {**function.attributes, **twin.attributes}
            )
        elif list(subgraphs(node)):
            results = self._control_flow(twin, given)
        elif kind_of(node) == "Constant" and (tensor := constant_tensor(twin.outputs[0])):
            results = [_constant(tensor)]
        else:
            self._proofs.infer(twin)
        for value, result in zip(node.outputs, results, strict=False):
            self._twins[value] = self._completed(result, value, inputs)

    def _control_flow(self, node: ir.Node, given: Mapping[str, ir.Attr]) -> Sequence[ir.Value]:
        graphs = list(subgraphs(node))
        if kind_of(node) == "If" and len(graphs) == 2:
            branches = [self._walk(graph, [], given) for graph in graphs]
            return [self._either(a, b, set()) for a, b in zip(*branches, strict=False)]
        if kind_of(node) == "Loop":
            return self._loop(node, graphs[0], given)
        for graph in graphs:
            self._walk(graph, [self._declared(value) for value in graph.inputs], given)
        return node.outputs

    def _loop(self, node: ir.Node, body: ir.Graph, given: Mapping[str, ir.Attr]) -> list[ir.Value]:
        """A carried value keeps a size only if a round that starts with it also ends with it."""
        counters = [self._declared(value) for value in body.inputs[:2]]
        carried = [self._shape_only(value) for value in node.inputs[2:] if value is not None]
        varying: set[Size] = set()
        while True:
            _, *after = self._walk(body, [*counters, *carried], given)
            widened = [self._either(a, b, varying) for a, b in zip(carried, after, strict=False)]
            if [value.shape for value in widened] == [value.shape for value in carried]:
                break
            carried = widened
        finals = [self._shape_only(value, forget=varying) for value in carried]
        return [*finals, *(ir.Value(type=value.type) for value in after[len(carried) :])]

    def _shape_only(self, value: ir.Value, forget: Collection[Size] = ()) -> ir.Value:
        """Without what is known of its elements, and with new symbols for those in `forget`."""
        if value.shape is None:
            return ir.Value(type=value.type)
        sizes = [self._dims.fresh() if size in forget else size for size in value.shape]
        return ir.Value(type=value.type, shape=ir.Shape(sizes))

    def _either(self, first: ir.Value, second: ir.Value, varying: set[Size]) -> ir.Value:
        """What is true of both. `varying` collects the symbols for sizes in which they differ."""
        type_ = first.type or second.type
        if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
            return ir.Value(type=type_)
        sizes = list(first.shape)
        for axis, other in enumerate(second.shape):
            if sizes[axis] != other and sizes[axis] not in varying:
                sizes[axis] = self._dims.fresh()
                varying.add(sizes[axis])
        return ir.Value(type=type_, shape=ir.Shape(sizes))

    def _completed(
        self, result: ir.Value, value: ir.Value, inputs: Sequence[ir.Value | None]
    ) -> ir.Value:
        """Fills what inference left open from the file, whose shapes may be stale otherwise."""
        result.type = result.type or value.type
        if value.shape is None:
            return result
        if result.shape is None:
            result.shape = ir.Shape([self._dims.fresh() for _ in value.shape])
        if len(value.shape) != len(result.shape):
            return result
        known = {symbol for v in inputs if v is not None for symbol in self._symbols(v)}
        sizes = list(result.shape)
        for axis, (size, said) in enumerate(zip(result.shape, value.shape, strict=True)):
            self._dims.label(size, said)
            if isinstance(said, int) and said >= 0:
                origins = self._dims.origins(str(size))
                self._is_stale |= bool(origins) and origins <= self._free
                if not self._is_stale and not known.issuperset(SYMBOL.findall(str(size))):
                    sizes[axis] = said
        result.shape = ir.Shape(sizes)
        return result

    def _symbols(self, twin: ir.Value) -> list[str]:
        held = self._context.get_symbolic_value(twin) or ()
        return [s for size in (*(twin.shape or ()), *held) for s in SYMBOL.findall(str(size))]


def _constant(tensor: ir.TensorProtocol) -> ir.Value:
    short = tensor if tensor.size <= _LONGEST_CONSTANT else None
    shape = ir.Shape(tensor.shape.numpy())
    return ir.Value(type=ir.TensorType(tensor.dtype), shape=shape, const_value=short)


def _resolved(node: ir.Node, given: Mapping[str, ir.Attr]) -> list[ir.Attr]:
    """Its attributes, with the caller's values in place of references."""
    found = (
        (a, given.get(a.ref_attr_name) if a.ref_attr_name else a) for a in node.attributes.values()
    )
    return [
        ir.Attr(own.name, own.type, source.value)
        for own, source in found
        if source is not None and source.value is not None
    ]
