"""The type of every value of a model, worked out on twins so that the model stays as it is.

onnx-shape-inference knows each op. It is driven from here, node by node, since it guesses where
we need proof: at broadcasts, slices of dynamic axes and control flow.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from opgraft.hosts.onnx.dims import SYMBOL, Dims, Size
from opgraft.hosts.onnx.nodes import (
    attribute,
    constant_tensor,
    dtype_name,
    input_of,
    kind_of,
    subgraphs,
)
from opgraft.ir.types import TensorType, UnknownType

_LONGEST_CONSTANT = 1024
_INDEX_DTYPES = (ir.DataType.INT64, ir.DataType.INT32)
_BROADCASTING = frozenset(
    "Add Sub Mul Div Pow Mod Max Min Sum Mean Where And Or Xor Equal Less Greater LessOrEqual "  # noqa: SIM905
    "GreaterOrEqual BitShift BitwiseAnd BitwiseOr BitwiseXor".split()
)


class Shapes:
    def __init__(self, model: ir.Model) -> None:
        registry.collect()
        self._functions = model.functions
        self._context = ShapeInferenceContext(model.opset_imports, policy="override")
        self._dims = Dims(self._context)
        self._twins: dict[ir.Value, ir.Value] = {}
        self._walk(model.graph, [self._declared(value) for value in model.graph.inputs], {})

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
        """Its elements, if it is a short vector of constants or of static sizes."""
        found = None if value is None else self._context.get_symbolic_value(self._twin(value))
        known = [size for size in found or () if isinstance(size, int)]
        return known if known == found else None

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
            sizes = [self._dims.declared(size) for size in value.shape]
            # One name on two axes is more often a placeholder than a promise.
            repeats = [not isinstance(s, int) and s in sizes[:i] for i, s in enumerate(sizes)]
            pairs = zip(sizes, repeats, strict=True)
            twin.shape = ir.Shape([self._dims.fresh() if again else s for s, again in pairs])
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
        elif any(graph is not None for graph in subgraphs(node)):
            results = self._control_flow(twin, given)
        else:
            self._apply_rule(twin)
        for value, result in zip(node.outputs, results, strict=False):
            self._twins[value] = self._completed(result, value, inputs)

    def _apply_rule(self, node: ir.Node) -> None:
        kind, context = kind_of(node), self._context
        rule = registry.get(node.domain, node.op_type, context.get_opset_version(node.domain))
        if kind == "Cast" and attribute(node, "to") not in _INDEX_DTYPES and node.inputs[0]:
            # The library would go on folding such a value with integer arithmetic.
            node.outputs[0].shape = node.inputs[0].shape
            node.outputs[0].dtype = ir.DataType(attribute(node, "to"))
            return
        # Whatever a rule trips over, the file's own word on the results still stands.
        with contextlib.suppress(Exception):
            if kind == "Constant" and (tensor := constant_tensor(node.outputs[0])):
                known, result = _constant(tensor), node.outputs[0]
                result.type, result.shape = known.type, known.shape
                result.const_value = known.const_value
            elif rule:
                rule(context, node)
        if node.outputs and node.outputs[0].shape is not None:
            sizes = self._proved(node, list(node.outputs[0].shape))
            node.outputs[0].shape = None if sizes is None else ir.Shape(sizes)

    def _proved(self, node: ir.Node, sizes: list[Size]) -> list[Size] | None:
        """The library's sizes for the first result, without its guesses."""
        kind = kind_of(node)
        shapes = [list(v.shape) for v in node.inputs if v is not None and v.shape is not None]
        if kind in _BROADCASTING:
            return self._broadcast(shapes) if len(shapes) == len(node.inputs) else None
        if kind == "Expand" and node.inputs[0] and node.inputs[1]:
            target = self._context.get_symbolic_value(node.inputs[1])
            known = target is not None and node.inputs[0].shape is not None
            return self._broadcast([shapes[0], target or []]) if known else None
        if kind == "MatMul" and len(shapes) == 2 and min(map(len, shapes)) > 2:
            return [*self._broadcast([shape[:-2] for shape in shapes]), *sizes[-2:]]
        if kind == "Concat":
            for axis in set(range(len(sizes))) - {attribute(node, "axis") % len(sizes)}:
                self._dims.liken(*(shape[axis] for shape in shapes))
        if kind == "Slice" and len(node.inputs) > 1:
            return self._sliced(node, shapes[0], sizes)
        if kind == "Reshape" and len(shapes) == 2:
            return _with_remainder(shapes[0], sizes)
        return sizes

    def _broadcast(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        return [
            self._dims.broadcast(shape[axis] for shape in shapes if -axis <= len(shape))
            for axis in range(-max(map(len, shapes)), 0)
        ]

    def _sliced(self, node: ir.Node, source: list[Size], sizes: list[Size]) -> list[Size]:
        def known(index: int) -> bool:
            value = input_of(node, index)
            found = [] if value is None else self._context.get_symbolic_value(value)
            return found is not None and all(isinstance(number, int) for number in found)

        if not (known(3) and known(4)):
            return [self._dims.fresh() for _ in source]
        named = input_of(node, 3)
        axes = self._context.get_symbolic_value(named) if named else range(len(source))
        cut = {int(str(axis)) % len(source) for axis in axes or ()}
        # An axis of unknown size may end before the slice does.
        return [
            whole
            if axis not in cut
            else self._dims.fresh()
            if isinstance(part, int) and not isinstance(whole, int)
            else part
            for axis, (whole, part) in enumerate(zip(source, sizes, strict=True))
        ]

    def _control_flow(self, node: ir.Node, given: Mapping[str, ir.Attr]) -> Sequence[ir.Value]:
        graphs = list(subgraphs(node))
        if kind_of(node) == "If" and len(graphs) == 2:
            return [*map(self._either, *(self._walk(graph, [], given) for graph in graphs))]
        if kind_of(node) == "Loop":
            return self._loop(node, graphs[0], given)
        for graph in graphs:
            self._walk(graph, [self._declared(value) for value in graph.inputs], given)
        return node.outputs

    def _loop(self, node: ir.Node, body: ir.Graph, given: Mapping[str, ir.Attr]) -> list[ir.Value]:
        """A carried value keeps a size only if a round that starts with it also ends with it."""
        counters = [self._declared(value) for value in body.inputs[:2]]
        carried = [self._either(value, value) for value in node.inputs[2:] if value is not None]
        varying: set[Size] = set()
        while True:
            _, *after = self._walk(body, [*counters, *carried], given)
            widened = [self._either(*pair, varying) for pair in zip(carried, after, strict=False)]
            if [value.shape for value in widened] == [value.shape for value in carried]:
                break
            carried = widened
        finals = [self._either(value, value, forget=varying) for value in carried]
        return [*finals, *(ir.Value(type=value.type) for value in after[len(carried) :])]

    def _either(
        self,
        first: ir.Value,
        second: ir.Value,
        varying: set[Size] | None = None,
        forget: set[Size] | None = None,
    ) -> ir.Value:
        """What is true of both. `varying` collects the symbols for sizes in which they differ."""
        value, varying = (
            ir.Value(type=first.type or second.type),
            set() if varying is None else varying,
        )
        if first.shape is not None and second.shape is not None:
            if len(first.shape) != len(second.shape):
                return value
            sizes = []
            for one, other in zip(first.shape, second.shape, strict=True):
                stays = (one == other or one in varying) and one not in (forget or ())
                sizes.append(one if stays else self._dims.fresh())
                varying.update(() if stays else sizes[-1:])
            value.shape = ir.Shape(sizes)
        return value

    def _completed(
        self, result: ir.Value, value: ir.Value, inputs: Sequence[ir.Value | None]
    ) -> ir.Value:
        """Fills what inference left open from the file, whose shapes may be stale otherwise."""
        stated = self._declared(value)
        result.type = result.type or stated.type
        if result.shape is None:
            result.shape = stated.shape
        elif stated.shape is not None and len(stated.shape) == len(result.shape):
            known = {symbol for v in inputs if v is not None for symbol in self._symbols(v)}
            sizes = list(result.shape)
            for axis, (size, said) in enumerate(zip(result.shape, stated.shape, strict=True)):
                if not known.issuperset(SYMBOL.findall(str(size))) and isinstance(said, int):
                    sizes[axis] = said
                self._dims.liken(sizes[axis], said)
            result.shape = ir.Shape(sizes)
        return result

    def _symbols(self, twin: ir.Value) -> list[str]:
        held = self._context.get_symbolic_value(twin) or ()
        return [s for size in (*(twin.shape or ()), *held) for s in SYMBOL.findall(str(size))]


def _with_remainder(source: Sequence[Size], sizes: list[Size]) -> list[Size]:
    """A reshape keeps the element count, which settles a size of -1 once the symbols cancel."""
    before, after = (
        Counter(s for s in shape if not isinstance(s, int)) for shape in (source, sizes)
    )
    count, known = (math.prod(s for s in shape if isinstance(s, int)) for shape in (source, sizes))
    if before - after or (after - before).total() != 1 or not known or count % known:
        return sizes
    (unknown,) = after - before
    return sizes if unknown in before else [count // known if s == unknown else s for s in sizes]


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
