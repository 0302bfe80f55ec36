"""The shape of one node's results, as far as it is certain.

onnx-shape-inference knows each op. It guesses at some sizes, and those are corrected here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from opgraft.hosts.onnx.dims import Count, Dims, Size
from opgraft.hosts.onnx.nodes import attribute, input_of, kind_of

_TO_THE_END = 2**31 - 1
_INDEX_DTYPES = (ir.DataType.INT64, ir.DataType.INT32)
_BROADCASTING = frozenset(
    "Add Sub Mul Div Pow Mod Max Min Sum Mean Where And Or Xor Equal Less Greater LessOrEqual "  # noqa: SIM905
    "GreaterOrEqual BitShift BitwiseAnd BitwiseOr BitwiseXor".split()
)
_MISJUDGED = ("CausalConvWithState", "MelWeightMatrix", "Unique")
_SAME_RULE = {"com.microsoft.FusedGemm": "Gemm", "com.microsoft.FusedConv": "Conv"}


class Proofs:
    def __init__(self, context: ShapeInferenceContext, dims: Dims) -> None:
        registry.collect()
        self._context, self._dims = context, dims

    def infer(self, node: ir.Node) -> None:
        """Sets the types and shapes of its results."""
        kind, context = kind_of(node), self._context
        if kind == "Cast" and attribute(node, "to") not in _INDEX_DTYPES and node.inputs[0]:
            # The library would go on folding such a value with integer arithmetic.
            node.outputs[0].shape = node.inputs[0].shape
            node.outputs[0].dtype = ir.DataType(attribute(node, "to"))
            return
        reverses = kind == "Slice" and min(self._integers(node, 4) or [1]) < 0
        if reverses and (whole := node.inputs[0]):
            # The library loses the first size of a reversed shape, so it is not shown the elements.
            node.replace_input_with(0, ir.Value(type=whole.type, shape=whole.shape))
        domain, name = ("", _SAME_RULE[kind]) if kind in _SAME_RULE else (node.domain, node.op_type)
        # Whatever a rule trips over, the file's own word on the results still stands.
        with contextlib.suppress(Exception):
            if rule := registry.get(domain, name, context.get_opset_version(domain)):
                rule(context, node)
        shapes = [*map(_sizes_of, node.inputs)]
        self._liken_operands(node, shapes)
        for result in node.outputs:
            sizes = self._proved(node, shapes, _sizes_of(result))
            result.shape = None if sizes is None else ir.Shape(sizes)

    def integers(self, value: ir.Value) -> list[int] | None:
        """Its elements, if it is a short vector of constants or of static sizes."""
        found = self._context.get_symbolic_value(value)
        known = [number for number in found or () if isinstance(number, int)]
        return known if known == found else None

    def _liken_operands(self, node: ir.Node, shapes: Sequence[list[Size] | None]) -> None:
        """The node runs only if these sizes are equal, or broadcast."""
        kind, groups = kind_of(node), list[Sequence[Size]]()
        if not shapes or not (x := shapes[0]):
            return
        if kind == "com.microsoft.SkipSimplifiedLayerNormalization" and shapes[1:] and shapes[1]:
            groups = [*zip(x[::-1], shapes[1][::-1], strict=False)]
        elif node.op_type == "RotaryEmbedding" and len(x) in (3, 4):
            rows = shapes[3] if not node.domain and input_of(node, 3) else shapes[1]
            if rows and len(rows) >= 2:
                groups = [(x[0], rows[0]), (x[-2], rows[1])]
        for group in groups:
            self._dims.liken(*group)

    def _proved(
        self, node: ir.Node, shapes: Sequence[list[Size] | None], sizes: list[Size] | None
    ) -> list[Size] | None:
        """`sizes` are the library's for one result, and `shapes` those of the inputs."""
        kind, source = kind_of(node), shapes[0] if shapes else None
        known = [shape for shape in shapes if shape is not None]
        if kind == "Expand":
            target = self._target(node)
            return None if source is None or target is None else self._broadcast([source, target])
        if sizes is None or kind in _MISJUDGED:
            return None
        if kind in _BROADCASTING:
            return self._broadcast(known) if len(known) == len(shapes) else None
        if kind == "MatMul" and len(known) == 2 and min(map(len, known)) > 2:
            return [*self._broadcast([shape[:-2] for shape in known]), *sizes[-2:]]
        if kind == "Concat" and {*map(len, known)} == {len(sizes)} != {0}:
            joined = attribute(node, "axis", 0) % len(sizes)
            return [
                size if axis == joined else self._dims.broadcast(shape[axis] for shape in known)
                for axis, size in enumerate(sizes)
            ]
        if source is None:
            return sizes
        if kind == "Slice" and len(shapes) > 1:
            return self._sliced(node, source, sizes)
        if kind in ("Reshape", "Flatten"):
            return self._with_remainder(source, sizes)
        if kind == "Squeeze" and not attribute(node, "axes") and not self._integers(node, 1):
            is_certain = self._integers(node, 1) == [] and not Count.of(source).factors
            return sizes if is_certain else None  # Any dynamic size may be 1.
        guessed = self._guessed_axes(node, source, sizes)
        return [self._dims.fresh() if axis in guessed else size for axis, size in enumerate(sizes)]

    def _guessed_axes(
        self, node: ir.Node, source: list[Size], sizes: list[Size]
    ) -> Collection[int]:
        kind, axes = kind_of(node), range(len(sizes))
        if kind == "Split" and not self._integers(node, 1) and input_of(node, 1):
            return [attribute(node, "axis", 0) % len(sizes)]
        if kind == "Einsum" and _shares_a_result_axis(attribute(node, "equation")):
            return [a for a in axes if sizes[a] == 1 or not isinstance(sizes[a], int)]
        if "Pool" in kind and "kernel_shape" in node.attributes:
            # The library and onnxruntime differ on a window that passes the edge.
            overhangs = attribute(node, "ceil_mode") or max(attribute(node, "dilations", [1])) > 1
            return [a for a in axes[2:] if overhangs or sizes[a] == 0]
        if kind in ("Resize", "Upsample"):
            # They also round differently.
            keeps_ratio = attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
            if keeps_ratio or not input_of(node, 3):
                return [a for a in axes if sizes[a] != source[a]]
        return ()

    def _integers(self, node: ir.Node, index: int) -> list[int] | None:
        """Those of one input: empty if it is left out, and None if they are not known."""
        value = input_of(node, index)
        return [] if value is None else self.integers(value)

    def _broadcast(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        return [
            self._dims.broadcast(shape[axis] for shape in shapes if -axis <= len(shape))
            for axis in range(-max(map(len, shapes)), 0)
        ]

    def _target(self, node: ir.Node) -> list[Size] | None:
        if (given := input_of(node, 1)) is None:
            return None
        if (sizes := self._context.get_symbolic_value(given)) is not None:
            return list(sizes)
        rank = given.shape[0] if given.shape else None
        return [self._dims.fresh() for _ in range(rank)] if isinstance(rank, int) else None

    def _sliced(self, node: ir.Node, source: list[Size], sizes: list[Size]) -> list[Size]:
        """The library's formulas take every symbol to be positive, and every bound to be met."""
        starts, ends, axes, steps = (self._integers(node, index) for index in range(1, 5))
        if axes is None:
            return [self._dims.fresh() for _ in source]
        count = len(starts or ends or source)
        cut = {axis % len(source): index for index, axis in enumerate(axes or range(count))}

        def size_of(axis: int) -> Size:
            if axis not in cut:
                return source[axis]
            if not starts or not ends or steps is None:
                return self._dims.fresh()
            if isinstance(source[axis], int):
                return sizes[axis]
            index = cut[axis]
            step = steps[index] if steps else 1
            is_whole = takes_all(starts[index], ends[index], step)
            return source[axis] if is_whole else self._dims.fresh()

        return [*map(size_of, range(len(source)))]

    def _with_remainder(self, source: Sequence[Size], sizes: list[Size]) -> list[Size]:
        """A reshape keeps the element count, which settles one size once the others cancel."""
        before, after = Count.of(source), Count.of(sizes)
        unknown = [*(after.factors - before.factors).elements()]
        axes = [axis for axis, size in enumerate(sizes) if [str(size)] == unknown]
        if len(axes) != 1 or not after.static or before.static % after.static:
            # The library's quotient would keep the file from saying what a -1 comes to.
            return [
                self._dims.fresh() if "/" in str(size) and size not in source else size
                for size in sizes
            ]
        size = Count(before.static // after.static, before.factors - after.factors).size
        self._dims.liken(size, sizes[axes[0]])
        return [*sizes[: axes[0]], size, *sizes[axes[0] + 1 :]]


def takes_all(start: int, end: int, step: int) -> bool:
    """Whether a slice holds the whole of an axis of any size."""
    return (start, step) == (0, 1) and end >= _TO_THE_END


def _sizes_of(value: ir.Value | None) -> list[Size] | None:
    """Where symbols cancel, the library still gives a formula."""
    if value is None or value.shape is None:
        return None
    return [int(str(size)) if str(size).isdigit() else size for size in value.shape]


def _shares_a_result_axis(equation: str) -> bool:
    """Such an axis broadcasts, and the library takes its size from the first operand."""
    operands, arrow, result = equation.partition("->")
    kept = set(result.replace(" ", "")) if arrow else {"."}
    return any(sum(letter in operand for operand in operands.split(",")) > 1 for letter in kept)
