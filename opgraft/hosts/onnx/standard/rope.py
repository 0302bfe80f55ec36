"""Writes a rotation as RotaryEmbedding."""

from __future__ import annotations

import onnx_ir as ir

from opgraft.hosts.onnx.grafter import Grafter, as_dtype, holding_all, operand_as
from opgraft.hosts.onnx.standard.columns import Columns
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir.fused.rope import Rope, members
from opgraft.ir.types import Shape, type_of


def obstacle(op: Rope, columns: Columns) -> str | None:
    attrs, tables = op.attrs, op.operands[-2:]
    if len(attrs.tensors) > 1:
        return "RotaryEmbedding rotates one tensor"
    if attrs.signs[0] == attrs.signs[1]:
        return "RotaryEmbedding needs the sine added to one member and taken from the other"
    for table in (t for t in tables if type_of(t).shape[-1] != attrs.pairs):
        labels = columns.of(table)
        first, second = members(attrs.writes, attrs.pairs)
        if [labels[c] for c in first] != [labels[c] for c in second]:
            return (
                "RotaryEmbedding takes one angle for each pair, and the graph does not show "
                "that its tables repeat theirs"
            )
    return None


def nodes_for(grafter: Grafter, op: Rope) -> list[ir.Value]:
    (x, cos, sin), attrs, (how,) = op.operands, op.attrs, op.attrs.tensors
    writer, pairs, shape = grafter.writer, attrs.pairs, type_of(x).shape
    dtype = holding_all(how.dtype, *(type_of(value).dtype for value in (x, cos, sin)))
    width = int(shape[-1])
    given = [operand_as(grafter, table, dtype) for table in (cos, sin)]
    whole = part = _as_large_as(grafter, operand_as(grafter, x, dtype), given)
    if how.start:
        part = writer.slice(whole, -1, how.start, width)
    if attrs.reads != attrs.writes:
        order = [0] * 2 * pairs
        for old, new in zip(members(attrs.reads, pairs), members(attrs.writes, pairs), strict=True):
            order[new.start : new.stop : new.step] = old
        order += range(2 * pairs, width - how.start)
        part = writer.node("Gather", part, writer.integers(order), axis=-1)

    tables, table_shapes = [], []
    for table, value in zip((cos, sin), given, strict=True):
        first = members(attrs.writes, pairs)[0]
        if type_of(table).shape[-1] != pairs:
            value = writer.slice(value, -1, first.start, first.stop, first.step)
        tables.append(value)
        table_shapes.append((*[1] * (len(shape) - type_of(table).rank), *type_of(table).shape))
    if attrs.signs[0] > 0:
        tables[1] = writer.node("Neg", tables[1])

    options = {"interleaved": int(attrs.writes == "interleaved"), "rotary_embedding_dim": 2 * pairs}
    part = _in_a_standard_layout(
        writer, part, (*shape[:-1], width - how.start), tables, table_shapes, pairs, options
    )
    if how.start:
        part = writer.node("Concat", writer.slice(whole, -1, 0, how.start), part, axis=-1)
    return [as_dtype(writer, part, dtype, how.dtype)]


def _as_large_as(grafter: Grafter, x: ir.Value, tables: list[ir.Value]) -> ir.Value:
    """A dynamic size of x may be 1 where that of a table is not."""
    writer = grafter.writer
    for table in tables:
        if not grafter.scope.shapes.holds_rows_of(x, table):
            rows = writer.slice(writer.node("Shape", table), 0, 0, -1)
            x = writer.node("Expand", x, writer.node("Concat", rows, writer.integers([1]), axis=0))
    return x


def _in_a_standard_layout(
    writer: Writer,
    x: ir.Value,
    shape: Shape,
    tables: list[ir.Value],
    table_shapes: list[Shape],
    pairs: int,
    options: dict[str, int],
) -> ir.Value:
    """The op takes [batch, heads, tokens, width] or [batch, tokens, heads * width].

    Its tables are [batch, tokens, pairs], and do not broadcast.
    """
    *leading, width = shape
    shared = [all(table[axis] == 1 for table in table_shapes) for axis in range(len(leading))]
    heads_first = len(shape) == 4 and shared[1]
    heads = leading[-1] if leading and shared[-1] and isinstance(leading[-1], int) else 1
    head_axis = 1 if heads_first else len(leading) - 1 if heads > 1 else None
    sizes = [
        1 if axis == head_axis else size if isinstance(size, int) else (x, axis)
        for axis, size in enumerate(leading)
    ]
    tables = [writer.node("Expand", table, writer.vector([*sizes, pairs])) for table in tables]
    if heads_first:
        rows = [writer.node("Gather", table, writer.integers(0), axis=1) for table in tables]
        return writer.node("RotaryEmbedding", x, *rows, **options)
    rows = [writer.node("Reshape", table, writer.integers([1, -1, pairs])) for table in tables]
    flat = writer.node("Reshape", x, writer.integers([1, -1, heads * int(width)]))
    rotated = writer.node("RotaryEmbedding", flat, *rows, num_heads=heads, **options)
    return writer.node("Reshape", rotated, writer.node("Shape", x), allowzero=1)
