"""The shapes of one node's results, as far as they hold in every run of onnxruntime.

Ops that take sizes as operands have their rules here. For the others onnx-shape-inference is
asked, and trusted as far as `trust` says.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from opgraft.hosts.onnx import sparse, trust
from opgraft.hosts.onnx.dims import Count, Dims, Size, Sizes, is_size, simplified
from opgraft.hosts.onnx.nodes import attribute, has_plain_flags, input_of, kind_of
from opgraft.hosts.onnx.propagation import LONGEST, Propagation, indices_of_slice
from opgraft.hosts.onnx.reshapes import Reshapes

_LONGEST_AXIS = 2**31 - 1
_MOST_TERMS = 16


class Proofs:
    def __init__(self, context: ShapeInferenceContext, dims: Dims, main: ir.Graph) -> None:
        registry.collect()
        self._context, self._dims = context, dims
        self._elements, self.reshapes = Propagation(), Reshapes(dims, main)
        self._parts: dict[ir.Value | None, list[Sizes]] = {}
        """The shapes in a sequence, where their number is known."""
        self.integers = self._elements.integers

    def infer(self, node: ir.Node, own: ir.Node) -> None:
        """Sets the types and shapes of its results. It is the shadow copy of the model's `own`."""
        if kind_of(node) in trust.BROADCASTING:
            self.reshapes.disambiguate(own, node.inputs)
        shapes = [None if v is None or v.shape is None else [*v.shape] for v in node.inputs]
        self._mark_compatible_operands(node, shapes)
        for index, guess in enumerate(self._by_library(node)):
            result = node.outputs[index]
            sizes: Sequence[Size | None] | None = None
            # Whatever a rule trips over would fail in onnxruntime too.
            with contextlib.suppress(ValueError, IndexError, TypeError, ZeroDivisionError):
                if not has_plain_flags(node):
                    pass
                elif kind_of(node) != "Reshape":
                    sizes = self._proved(node, index, shapes, guess)
                elif (target := self._vector(node, 1)) is not None:
                    sizes = self.reshapes.sizes(own, node, shapes[0], target)
            result.type = guess.type
            result.shape = None if sizes is None else ir.Shape([*map(self._dims.or_fresh, sizes)])
        self._elements.through(node)

    def _by_library(self, node: ir.Node) -> Sequence[ir.Value]:
        """On a copy, which shows it only those elements that it cannot misread."""
        kind, attributes = kind_of(node), list(node.attributes.values())
        if kind == sparse.OP:
            return [ir.Value(type=ir.TensorType(attribute(node, "values").dtype))]
        is_asked = kind in trust.EXACT or kind in trust.LEADING_AXES or bool(node.domain)
        inputs = [value and self._shown(value, is_asked) for value in node.inputs]
        if "gather_axis" in node.attributes:
            attributes.append(ir.AttrInt64("axis", attribute(node, "gather_axis")))
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
        same_rule = trust.SAME_RULE.get(kind)
        domain, name = ("", same_rule) if same_rule else (node.domain, node.op_type)
        with contextlib.suppress(Exception):
            if rule := registry.get(domain, name, self._context.get_opset_version(domain)):
                rule(self._context, copy)
        if (typed := input_of(node, trust.TYPED_BY.get(kind, len(inputs)))) is not None:
            copy.outputs[0].type = typed.type
        return copy.outputs

    def _shown(self, value: ir.Value, with_shape: bool) -> ir.Value:
        if not with_shape:
            return ir.Value(type=value.type)
        shown = ir.Value(type=value.type, shape=value.shape, const_value=value.const_value)
        if (elements := self._elements.of(value)) is not None and elements.ndim <= 1:
            if self.integers(value) is not None and value.dtype:
                shown.const_value = ir.Tensor(elements.astype(value.dtype.numpy()))
            elif all(map(is_size, elements.flat)):
                self._context.set_symbolic_value(shown, [*elements.flat])
        return shown

    def _mark_compatible_operands(self, node: ir.Node, shapes: Sequence[Sizes | None]) -> None:
        """The node runs only if these sizes are equal, or broadcast."""
        kind, groups = kind_of(node), list[Sequence[Size]]()
        if not shapes or not (x := shapes[0]):
            return
        if (
            kind.startswith("com.microsoft.Skip")
            and kind.endswith("LayerNormalization")
            and shapes[1:]
            and shapes[1]
        ):
            groups = [*zip(x[::-1], shapes[1][::-1], strict=False)]
        elif node.op_type == "RotaryEmbedding" and len(x) in (3, 4) and shapes[1:]:
            rows = shapes[3] if not node.domain and input_of(node, 3) else shapes[1]
            if rows and len(rows) >= 2:
                groups = [(x[0], rows[0]), (x[-2], rows[1])]
        elif kind == "Attention":
            groups = [[shape[0] for shape in shapes[:3] if shape]]
        for group in groups:
            self._dims.mark_compatible(*group)

    def _proved(
        self, node: ir.Node, index: int, shapes: Sequence[Sizes | None], guess: ir.Value
    ) -> Sequence[Size | None] | None:
        """Of the result `index`. `shapes` are those of the inputs. None is any size."""
        kind, source = kind_of(node), shapes[0] if shapes else None
        known = [shape for shape in shapes if shape is not None]
        match kind:
            case sparse.OP:
                return list(attribute(node, "dims"))
            case "Range":
                return [self._length_of_range(node)]
            case "ConstantOfShape":
                return self._vector(node, 0)
            case "Expand":
                if source is None or (target := self._vector(node, 1)) is None:
                    return None
                return self._broadcast([source, [*map(self._dims.or_fresh, target)]])
            case _ if kind in trust.BROADCASTING:
                return self._broadcast(known) if len(known) == len(shapes) else None
            case "Concat":
                return self._joined(node, known, are_all=len(known) == len(shapes))
            case "Slice":
                return None if source is None else self._sliced(node, source)
            case "Compress":
                if source is None or (axis := attribute(node, "axis")) is None:
                    return None if "axis" in node.attributes else [None]
                return [None if a == axis % len(source) else n for a, n in enumerate(source)]
            case "SplitToSequence":
                return None if source is None else self._part(node, source)
            case "SequenceAt":
                parts, position = self._parts.get(node.inputs[0]), self._integers(node, 1)
                return parts[position[0]] if parts and position else source
            case _ if kind in trust.SAME_SHAPE:
                is_sum = index == 3 and "Skip" in kind
                return source if not index or is_sum or kind == "Dropout" else None
            case _ if kind in trust.SAME_ROWS:
                return source and [*source[:-1], attribute(node, "N")]
            case "com.microsoft.GroupQueryAttention" if source and len(source) == 3 and index < 3:
                heads, groups = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
                each = heads if input_of(node, 1) else heads + 2 * groups
                width = source[2] // each if isinstance(source[2], int) else None
                return (
                    [source[0], groups, None, width]
                    if index
                    else [*source[:2], width and heads * width]
                )
            case "Attention" if (
                source and shapes[2] and len(source) == len(shapes[2]) and index < 3
            ):
                return _of_attention(node, index, source, shapes[1] or [], shapes[2])
            case "com.microsoft.GatherBlockQuantized" if source and shapes[1] is not None:
                axis, data = attribute(node, "gather_axis", 0) % len(source), node.inputs[0]
                each = (
                    8 // attribute(node, "bits", 4)
                    if data and data.dtype == ir.DataType.UINT8
                    else 1
                )
                gathered = [*source[:axis], *shapes[1], *source[axis + 1 :]]
                return [*gathered[:-1], gathered[-1] * each if axis + 1 < len(source) else None]
            case _ if (
                trust.SAME_RULE.get(kind) == "MatMul" and source and len(shapes[1] or ()) == 2
            ):
                return [*source[:-1], *(shapes[1] or ())[1:]]
            case "DynamicQuantizeLinear":
                return [] if index else source
        if guess.shape is None:
            return None
        sizes: list[Size | None] = [*map(simplified, guess.shape)]
        if kind in trust.LEADING_AXES and not index:
            sure = min(trust.LEADING_AXES[kind], len(sizes) - 1)
            return [size if axis < sure else None for axis, size in enumerate(sizes)]
        return self._corrected(node, shapes, sizes) if kind in trust.EXACT else None

    def _corrected(
        self, node: ir.Node, shapes: Sequence[Sizes | None], sizes: list[Size | None]
    ) -> Sequence[Size | None] | None:
        kind, source = kind_of(node), shapes[0] if shapes else None
        if "MatMul" in kind and source and shapes[1] and min(len(source), len(shapes[1])) > 2:
            if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
                return [None] * len(sizes)
            return [*self._broadcast([source[:-2], shapes[1][:-2]]), *sizes[-2:]]
        if source is None:
            return sizes
        if kind == "Squeeze" and not attribute(node, "axes") and not self._integers(node, 1):
            is_certain = not input_of(node, 1) and not Count.of(source).factors
            return sizes if is_certain else None  # Any dynamic size may be 1.
        guessed = self._guessed_axes(node, source, sizes)
        return [None if axis in guessed else size for axis, size in enumerate(sizes)]

    def _guessed_axes(
        self, node: ir.Node, source: Sizes, sizes: list[Size | None]
    ) -> Collection[int]:
        kind, axes = kind_of(node), range(len(sizes))
        if kind == "Split" and not self._integers(node, 1) and input_of(node, 1):
            return [attribute(node, "axis", 0) % len(sizes)]
        if kind == "NonZero" and not source:
            return axes
        if kind == "Pad" and self._integers(node, 3) is None:
            return axes
        if kind == "Einsum" and _shares_a_result_axis(attribute(node, "equation")):
            return [a for a in axes if sizes[a] == 1 or not isinstance(sizes[a], int)]
        if "Conv" in kind or "kernel_shape" in node.attributes:
            # The library and onnxruntime differ on a window that passes the edge.
            is_dilated = max(attribute(node, "dilations", [1])) > 1 and not _is_pointwise(node)
            pads_itself = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
            overhangs = attribute(node, "ceil_mode") or (is_dilated and "Pool" in kind)
            overhangs = overhangs or (pads_itself and (is_dilated or "pads" in node.attributes))
            return [a for a in axes[2:] if overhangs or sizes[a] == 0]
        if kind == "Resize":
            # They also round differently.
            if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
                return axes
            if not self._vector(node, 3):
                scales = input_of(node, 2)
                tensor = scales.const_value if scales is not None else None
                if tensor is None or "crop" in attribute(
                    node, "coordinate_transformation_mode", ""
                ):
                    return axes
                scaled = zip(attribute(node, "axes") or axes, tensor.numpy(), strict=True)
                return [axis % len(sizes) for axis, scale in scaled if scale % 1]
        return ()

    def _integers(self, node: ir.Node, index: int) -> list[int] | None:
        """Those of one input: empty if it is left out, and None if they are not known."""
        value = input_of(node, index)
        return [] if value is None else self.integers(value)

    def _vector(self, node: ir.Node, index: int) -> list[Size | None] | None:
        return self.elements(input_of(node, index))

    def elements(self, value: ir.Value | None) -> list[Size | None] | None:
        """If their number is known."""
        elements = None if value is None else self._elements.of(value)
        return None if elements is None else [*elements.flat]

    def _broadcast(self, shapes: Sequence[Sequence[Size]]) -> Sizes:
        return [
            self._dims.broadcast(shape[axis] for shape in shapes if -axis <= len(shape))
            for axis in range(-max(map(len, shapes)), 0)
        ]

    def _joined(
        self, node: ir.Node, shapes: Sequence[Sizes], are_all: bool
    ) -> list[Size | None] | None:
        if len({*map(len, shapes)}) != 1 or not are_all:
            return None
        columns = [*zip(*shapes, strict=True)]
        joined = attribute(node, "axis") % len(columns)
        parts = columns[joined]
        is_long = sum(not isinstance(size, int) for size in parts) > _MOST_TERMS
        total: Size | None = None if is_long else sum(parts, 0)
        return [
            total if axis == joined else self._shared(shapes, axis) for axis in range(len(columns))
        ]

    def _shared(self, shapes: Sequence[Sizes], axis: int) -> Size | None:
        """ONNX wants equal sizes, but onnxruntime lets an input pass beside an empty operand."""
        column, factors = [shape[axis] for shape in shapes], self._dims.factors
        static, fed = {n for n in column if isinstance(n, int)}, any(map(self._dims.is_fed, column))
        if len(static) + fed < 2:
            return self._dims.broadcast(column)
        common = set.intersection(*map(factors, shapes))
        # If such an operand is empty, all are.
        return next((s[axis] for s in shapes if 0 not in s and factors(s) == common), None)

    def _length_of_range(self, node: ir.Node) -> Size | None:
        start, limit, delta = ((self._vector(node, index) or [None])[0] for index in range(3))
        if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
            return max(-((start - limit) // delta), 0)
        return None if start is None or limit is None or delta != 1 else limit - start

    def _sliced(self, node: ir.Node, source: Sizes) -> list[Size | None]:
        starts, ends, steps = (self._vector(node, index) for index in (1, 2, 4))
        if (axes := self._integers(node, 3)) is None or starts is None:
            return [None] * len(source)
        sizes: list[Size | None] = [*source]
        for index, axis in enumerate(axes or range(len(starts))):
            size, start, end = source[axis], starts[index], ends[index] if ends else None
            step = steps[index] if steps else None if input_of(node, 4) else 1
            sizes[axis] = None
            if not isinstance(start, int) or not isinstance(step, int) or end is None:
                continue
            if isinstance(size, int) and isinstance(end, int):
                sizes[axis] = len(indices_of_slice(size, start, end, step))
            elif takes_all(start, end, step) or (start, end, step) == (0, size, 1):
                sizes[axis] = size
        return sizes

    def _part(self, node: ir.Node, source: Sizes) -> list[Size | None] | None:
        """A sequence has the shape that all of its tensors share."""
        axis, split = attribute(node, "axis", 0) % len(source), input_of(node, 1)
        before, whole, after = source[:axis], source[axis], source[axis + 1 :]
        if split is None:
            return [*before, *[1] * attribute(node, "keepdims", 1), *after]
        if not attribute(node, "keepdims", 1):
            return None  # ONNX ignores it here, and onnxruntime does not.
        lengths = self.integers(split) or []
        if lengths and not split.shape:
            each, total = lengths[0], whole if isinstance(whole, int) else 0
            starts = range(0, total, each) if total <= LONGEST * each else ()
            lengths = [min(each, total - start) for start in starts]
        self._parts[node.outputs[0]] = [[*before, length, *after] for length in lengths]
        return [*before, lengths[0] if len({*lengths}) == 1 else None, *after]


def _of_attention(
    node: ir.Node, index: int, query: Sizes, keys: Sizes, values: Sizes
) -> list[Size | None]:
    new = keys if index == 1 else values
    if len(query) == 4:
        return [query[0], new[1], None, new[3]] if index else [*query[:3], new[3]]
    groups = attribute(node, "kv_num_heads")
    width = new[2] // groups if isinstance(new[2], int) else None
    return (
        [query[0], groups, None, width]
        if index
        else [*query[:2], width and width * attribute(node, "q_num_heads")]
    )


def takes_all(start: int, end: Size, step: int) -> bool:
    """Whether a slice holds the whole of an axis of any size."""
    return (start, step) == (0, 1) and isinstance(end, int) and end >= _LONGEST_AXIS


def constant(tensor: ir.TensorProtocol) -> ir.Value:
    short = tensor if tensor.size <= LONGEST else None
    shape = ir.Shape(tensor.shape.numpy())
    return ir.Value(type=ir.TensorType(tensor.dtype), shape=shape, const_value=short)


def _is_pointwise(node: ir.Node) -> bool:
    weight = input_of(node, 1) if node.op_type == "Conv" else None
    return weight is not None and weight.shape is not None and {*weight.shape[2:]} == {1}


def _shares_a_result_axis(equation: str) -> bool:
    """Such an axis broadcasts, and the library takes its size from the first operand."""
    operands, arrow, result = equation.partition("->")
    kept = set(result.replace(" ", "")) if arrow else {"."}
    return any(sum(letter in operand for operand in operands.split(",")) > 1 for letter in kept)
