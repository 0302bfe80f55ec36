"""What an input stands for, by the nodes that read it or else by its name."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import onnx_ir as ir

from opgraft.hosts.onnx.nodes import attribute, constant_tensor, kind_of

_MOVES = (
    *("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Tile", "Slice", "Concat", "Split", "Gather"),
)
_ON_THE_WAY_TO_AN_ANGLE = (*_MOVES, "Mul", "MatMul", "Div", "Einsum", "Add")
_NO_LIMIT = 1 << 15


class Role(NamedTuple):
    kind: Literal["numbers", "ids", "positions", "mask", "text"]
    limit: int = _NO_LIMIT
    """The rows of the smallest table that it indexes."""


def role_of(value: ir.Value, model: ir.Model) -> Role:
    dtype, name = value.dtype or ir.DataType.FLOAT, str(value.name).lower()
    if dtype == ir.DataType.STRING:
        return Role("text")
    if dtype == ir.DataType.BOOL or ("mask" in name and not dtype.is_integer()):
        return Role("mask")
    if not dtype.is_integer():
        return Role("numbers")
    rows = [n for node, index in _readers(value, model, _MOVES) if (n := _rows(node, index))]
    angles = _readers(value, model, _ON_THE_WAY_TO_AN_ANGLE)
    turns = not rows and any(kind_of(node) in ("Cos", "Sin") for node, _ in angles)
    rotates = any("Rotary" in node.op_type for node, _ in _readers(value, model, _MOVES))
    if turns or rotates or "position" in name:
        return Role("positions", min(rows, default=_NO_LIMIT))
    if rows:
        return Role("ids", min(rows))
    is_bytes = dtype.bitwidth == 8 and "mask" not in name
    return Role("ids", int(dtype.max) + 1) if is_bytes else Role("mask")


def _readers(
    value: ir.Value, model: ir.Model, through: tuple[str, ...]
) -> Iterator[tuple[ir.Node, int]]:
    pending, seen = [value], {value}
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            following: list[ir.Value] = []
            if (function := model.functions.get(node.op_identifier())) is not None:
                following = list(function.inputs[index : index + 1])
            elif kind_of(node) in through and (not index or kind_of(node) not in _MOVES[:-3]):
                following = [] if _rows(node, index) else list(node.outputs)
            pending += [v for v in following if v not in seen]
            seen.update(following)


def _rows(node: ir.Node, index: int) -> int | None:
    """Of the table in which the node looks up its input `index`."""
    tables = {
        ("Gather", 1): 0,
        ("com.microsoft.GatherBlockQuantized", 1): 0,
        ("RotaryEmbedding", 3): 1,
        ("com.microsoft.RotaryEmbedding", 1): 2,
        ("com.microsoft.EmbedLayerNormalization", 0): 2,
        ("com.microsoft.EmbedLayerNormalization", 1): 4,
    }
    if (slot := tables.get((kind_of(node), index))) is None:
        return None
    table = node.inputs[slot]
    while table is not None and table.shape is None and (maker := table.producer()) is not None:
        if kind_of(maker) not in ("Cast", "Identity", "DequantizeLinear"):
            break
        table = maker.inputs[0]
    tensor = constant_tensor(table)
    shape = tensor.shape if tensor is not None else table.shape if table is not None else None
    rows = shape[attribute(node, "axis", 0)] if shape else None
    return rows if isinstance(rows, int) else 2
