"""What an input stands for, by the nodes that read it or else by its name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir

from opgraft.hosts.onnx.nodes import attribute, constant_tensor, kind_of

_ONE_SOURCE = (
    *("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Tile", "Slice", "Split", "Gather", "Pad"),
)
"""These move the elements of their first input. Their others are sizes and indices."""
_MOVES = (*_ONE_SOURCE, "Concat")
_ON_THE_WAY_TO_AN_ANGLE = (*_MOVES, "Mul", "MatMul", "Div", "Einsum", "Add")
_ON_THE_WAY_TO_A_ROW = (*_MOVES, "Where", "Add", "Sub", "Clip", "Max", "Min", "Mod")
_ON_THE_WAY_TO_A_CONVOLUTION = ("Cast", "Identity", "Pad", "Add", "Sub", "Mul", "Div")
_TABLES = {
    ("Gather", 1): 0,
    ("com.microsoft.GatherBlockQuantized", 1): 0,
    ("RotaryEmbedding", 3): 1,
    ("com.microsoft.RotaryEmbedding", 1): 2,
    ("com.microsoft.EmbedLayerNormalization", 0): 2,
    ("com.microsoft.EmbedLayerNormalization", 1): 4,
}
"""For an op and its input that holds indices, the input that holds the table."""
_NO_LIMIT = 1 << 15


class Role(NamedTuple):
    kind: Literal["numbers", "counts", "ids", "positions", "mask", "text"]
    limit: int = _NO_LIMIT
    """The rows of the smallest table that it indexes."""
    channels: int | None = None
    """Those that a convolution expects of it."""


def roles_of(inputs: Sequence[ir.Value], model: ir.Model) -> dict[str, Role]:
    """Beside token ids, other integers are taken for masks and flags, for which 0 and 1 will do."""
    roles = {str(value.name): _role_of(value, model) for value in inputs}
    if any(role.kind == "ids" for role in roles.values()):
        return {name: Role("mask") if r.kind == "counts" else r for name, r in roles.items()}
    return roles


def _role_of(value: ir.Value, model: ir.Model) -> Role:
    dtype, name = value.dtype or ir.DataType.FLOAT, str(value.name).lower()
    if dtype == ir.DataType.STRING:
        return Role("text")
    if dtype == ir.DataType.BOOL or "mask" in name:
        return Role("mask")
    if not dtype.is_integer():
        return Role("numbers", channels=_channels(value, model))

    def rows(through: tuple[str, ...]) -> list[int]:
        return [n for reader in _readers(value, model, through) if (n := _rows(*reader))]

    # An offset may be added on the way, so such ids stay in the table's first half.
    limits = rows(_MOVES) or [(n + 1) // 2 for n in rows(_ON_THE_WAY_TO_A_ROW)]
    angles = _readers(value, model, _ON_THE_WAY_TO_AN_ANGLE)
    turns = not limits and any(kind_of(node) in ("Cos", "Sin") for node, _ in angles)
    rotates = any("Rotary" in node.op_type for node, _ in _readers(value, model, _MOVES))
    if turns or rotates or "position" in name:
        return Role("positions", min(limits, default=_NO_LIMIT))
    if limits or dtype.bitwidth == 8:
        return Role("ids", min([*limits, int(dtype.max) + 1]), _channels(value, model))
    return Role("counts")


def _channels(value: ir.Value, model: ir.Model) -> int | None:
    for node, index in _readers(value, model, _ON_THE_WAY_TO_A_CONVOLUTION):
        convolves = kind_of(node) == "Conv" and index == 0
        if convolves and (weight := constant_tensor(node.inputs[1])) is not None:
            return int(weight.shape.numpy()[1] * attribute(node, "group", 1))
    return None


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
            elif kind_of(node) in through and (not index or kind_of(node) not in _ONE_SOURCE):
                following = list(node.outputs)
            pending += [v for v in following if v not in seen]
            seen.update(following)


def _rows(node: ir.Node, index: int) -> int | None:
    """Of the table in which the node looks up its input `index`."""
    if (slot := _TABLES.get((kind_of(node), index))) is None:
        return None
    table = node.inputs[slot]
    while table is not None and table.shape is None and (maker := table.producer()) is not None:
        if kind_of(maker) not in ("Cast", "Identity", "DequantizeLinear"):
            break
        table = maker.inputs[0]
    tensor = constant_tensor(table)
    shape = tensor.shape if tensor is not None else table.shape if table is not None else None
    axis = attribute(node, "axis", 0)
    rows = shape[axis] if shape and -len(shape) <= axis < len(shape) else None
    return rows if isinstance(rows, int) else 2  # For a table of unknown size, 0 and 1 will do.
