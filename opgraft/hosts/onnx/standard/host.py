"""A graph that takes only standard nodes: RMSNormalization and RotaryEmbedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.composites import COMPOSITES
from opgraft.hosts.onnx.grafter import Grafter, Scope
from opgraft.hosts.onnx.host import OnnxHost
from opgraft.hosts.onnx.readers import READERS
from opgraft.hosts.onnx.standard.columns import Columns
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.norm import RmsNorm
from opgraft.ir.fused.rope import Rope, members
from opgraft.ir.types import Shape, type_of

OPSET = 23


class StandardHost(OnnxHost):
    own_ops = True
    readers = READERS | COMPOSITES

    def __init__(self, scope: Scope, kernels: str) -> None:
        super().__init__(scope, kernels)
        self._columns = Columns(scope)

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        if isinstance(op, RmsNorm):
            return _norm_obstacle(op) or self.mismatch(op)
        if isinstance(op, Rope):
            return _rope_obstacle(op, self._columns) or self.mismatch(op)
        return "there is no standard op for it"

    def nodes_for(self, grafter: Grafter, op: FusedOp[Any]) -> Sequence[ir.Value]:
        if isinstance(op, RmsNorm):
            return _rms_normalization(grafter, op)
        assert isinstance(op, Rope)
        return _rotary_embedding(grafter, op)


def _norm_obstacle(op: RmsNorm) -> str | None:
    if op.attrs.epsilon is None:
        return "RMSNormalization needs a constant epsilon"
    if op.attrs.epilogue:
        return "RMSNormalization takes in no steps"
    if op.attrs.round_root != "fp32":
        return f"it rounds its root to {op.attrs.round_root}, and RMSNormalization does not"
    if not isinstance(type_of(op.operands[0]).shape[-1], int):
        return "the row width is not known in advance"
    return None


def _rms_normalization(grafter: Grafter, op: RmsNorm) -> list[ir.Value]:
    """The standard op rounds to its one type before the scale multiplies."""
    attrs, named, writer = op.attrs, op.named_operands, grafter.writer
    x, x_dtype, sums = grafter.value(named["x"]), type_of(named["x"]).dtype, []
    width = int(type_of(named["x"]).shape[-1])
    if attrs.residual:
        wide = _promoted(x_dtype, type_of(named["residual"]).dtype, attrs.residual)
        summands = (_operand_as(grafter, named[name], wide) for name in ("x", "residual"))
        total = writer.node("Add", *summands)
        x, x_dtype = _as_dtype(writer, total, wide, attrs.residual), attrs.residual
        sums.append(x)

    def normed(scale: ir.Value | None, dtype: str) -> ir.Value:
        scale = scale or writer.node("Expand", writer.number(1, dtype), writer.integers([width]))
        source = _as_dtype(writer, x, x_dtype, dtype)
        return writer.node("RMSNormalization", source, scale, axis=-1, epsilon=attrs.epsilon)

    if not attrs.weight:
        dtype = _promoted(x_dtype, attrs.dtype)
        return [_as_dtype(writer, normed(None, dtype), dtype, attrs.dtype), *sums]
    scale, scale_dtype = grafter.value(named["weight"]), type_of(named["weight"]).dtype
    scale = writer.reshape(scale, type_of(named["weight"]).shape, (width,))
    if attrs.one_plus_weight:
        wide = _promoted(scale_dtype, attrs.one_plus_weight)
        widened = _as_dtype(writer, scale, scale_dtype, wide)
        scale_dtype = attrs.one_plus_weight
        one_plus = writer.node("Add", widened, writer.number(1, wide))
        scale = _as_dtype(writer, one_plus, wide, scale_dtype)
    dtype = _promoted(x_dtype, scale_dtype, attrs.round_normed, attrs.dtype)
    scale = _as_dtype(writer, scale, scale_dtype, dtype)
    if dtype == attrs.round_normed:
        return [_as_dtype(writer, normed(scale, dtype), dtype, attrs.dtype), *sums]
    inner = _promoted(x_dtype, attrs.round_normed)
    rounded = _as_dtype(writer, normed(None, inner), inner, attrs.round_normed)
    product = writer.node("Mul", _as_dtype(writer, rounded, attrs.round_normed, dtype), scale)
    return [_as_dtype(writer, product, dtype, attrs.dtype), *sums]


def _rope_obstacle(op: Rope, columns: Columns) -> str | None:
    attrs, caches = op.attrs, op.operands[-2:]
    if len(attrs.tensors) > 1:
        return "RotaryEmbedding rotates one tensor"
    if attrs.signs[0] == attrs.signs[1]:
        return "RotaryEmbedding needs the sine added to one member and taken from the other"
    for cache in (t for t in caches if type_of(t).shape[-1] != attrs.pairs):
        labels = columns.of(cache)
        first, second = members(attrs.writes, attrs.pairs)
        if [labels[c] for c in first] != [labels[c] for c in second]:
            return (
                "RotaryEmbedding takes one angle for each pair, and the graph does not show "
                "that its tables repeat theirs"
            )
    return None


def _rotary_embedding(grafter: Grafter, op: Rope) -> list[ir.Value]:
    (x, cos, sin), attrs, (how,) = op.operands, op.attrs, op.attrs.tensors
    writer, pairs, shape = grafter.writer, attrs.pairs, type_of(x).shape
    dtype = _promoted(how.dtype, *(type_of(value).dtype for value in (x, cos, sin)))
    width = int(shape[-1])
    given = [_operand_as(grafter, cache, dtype) for cache in (cos, sin)]
    whole = part = _as_large_as(grafter, _operand_as(grafter, x, dtype), given)
    if how.start:
        part = writer.slice(whole, -1, how.start, width)
    if attrs.reads != attrs.writes:
        order = [0] * 2 * pairs
        for old, new in zip(members(attrs.reads, pairs), members(attrs.writes, pairs), strict=True):
            order[new.start : new.stop : new.step] = old
        order += range(2 * pairs, width - how.start)
        part = writer.node("Gather", part, writer.integers(order), axis=-1)

    caches, cache_shapes = [], []
    for cache, value in zip((cos, sin), given, strict=True):
        first = members(attrs.writes, pairs)[0]
        if type_of(cache).shape[-1] != pairs:
            value = writer.slice(value, -1, first.start, first.stop, first.step)
        caches.append(value)
        cache_shapes.append((*[1] * (len(shape) - type_of(cache).rank), *type_of(cache).shape))
    if attrs.signs[0] > 0:
        caches[1] = writer.node("Neg", caches[1])

    options = {"interleaved": int(attrs.writes == "interleaved"), "rotary_embedding_dim": 2 * pairs}
    part = _in_a_standard_layout(
        writer, part, (*shape[:-1], width - how.start), caches, cache_shapes, pairs, options
    )
    if how.start:
        part = writer.node("Concat", writer.slice(whole, -1, 0, how.start), part, axis=-1)
    return [_as_dtype(writer, part, dtype, how.dtype)]


def _as_large_as(grafter: Grafter, x: ir.Value, caches: list[ir.Value]) -> ir.Value:
    """A dynamic size of x may be 1 where that of the cos/sin cache is not."""
    writer = grafter.writer
    for cache in caches:
        if not grafter.scope.shapes.holds_rows_of(x, cache):
            rows = writer.slice(writer.node("Shape", cache), 0, 0, -1)
            x = writer.node("Expand", x, writer.node("Concat", rows, writer.integers([1]), axis=0))
    return x


def _in_a_standard_layout(
    writer: Writer,
    x: ir.Value,
    shape: Shape,
    caches: list[ir.Value],
    cache_shapes: list[Shape],
    pairs: int,
    options: dict[str, int],
) -> ir.Value:
    """The op takes [batch, heads, tokens, width] or [batch, tokens, heads * width].

    Its cos and sin caches are [batch, tokens, pairs], and do not broadcast.
    """
    *leading, width = shape
    shared = [all(cache[axis] == 1 for cache in cache_shapes) for axis in range(len(leading))]
    heads_first = len(shape) == 4 and shared[1]
    heads = leading[-1] if leading and shared[-1] and isinstance(leading[-1], int) else 1
    head_axis = 1 if heads_first else len(leading) - 1 if heads > 1 else None
    sizes = [
        1 if axis == head_axis else size if isinstance(size, int) else (x, axis)
        for axis, size in enumerate(leading)
    ]
    caches = [writer.node("Expand", cache, writer.vector([*sizes, pairs])) for cache in caches]
    if heads_first:
        rows = [writer.node("Gather", cache, writer.integers(0), axis=1) for cache in caches]
        return writer.node("RotaryEmbedding", x, *rows, **options)
    rows = [writer.node("Reshape", cache, writer.integers([1, -1, pairs])) for cache in caches]
    flat = writer.node("Reshape", x, writer.integers([1, -1, heads * int(width)]))
    rotated = writer.node("RotaryEmbedding", flat, *rows, num_heads=heads, **options)
    return writer.node("Reshape", rotated, writer.node("Shape", x), allowzero=1)


def _as_dtype(writer: Writer, value: ir.Value, source: str, dtype: str) -> ir.Value:
    return value if source == dtype else writer.cast(value, dtype)


def _operand_as(grafter: Grafter, value: SSAValue, dtype: str) -> ir.Value:
    return _as_dtype(grafter.writer, grafter.value(value), type_of(value).dtype, dtype)


def _promoted(*dtypes: str) -> str:
    """The narrowest type that holds the values of each."""
    return dtypes[0] if len(set(dtypes)) == 1 else "fp32"
