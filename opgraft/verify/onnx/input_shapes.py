"""What each input of a model stands for, and sizes for its dynamic axes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir

from opgraft.hosts.onnx.nodes import attribute, constant_tensor, kind_of
from opgraft.verify.compare import Array, type_text

_BATCH, _TOKENS, _PAST, _PIXELS = 2, 8, 3, 64
_ONE_SOURCE = (
    *("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Tile", "Slice", "Split", "Gather", "Pad"),
)
"""These move the elements of their first input. Their others are sizes and indices."""
_MOVES = (*_ONE_SOURCE, "Concat")
_BEFORE_COS_SIN = (*_MOVES, "Mul", "MatMul", "Div", "Einsum", "Add")
_BEFORE_LOOKUP = (*_MOVES, "Where", "Add", "Sub", "Clip", "Max", "Min", "Mod")
_BEFORE_CONV = ("Cast", "Identity", "Pad", "Add", "Sub", "Mul", "Div")
_TABLES = {
    ("Gather", 1): 0,
    ("com.microsoft.GatherBlockQuantized", 1): 0,
    ("RotaryEmbedding", 3): 1,
    ("com.microsoft.RotaryEmbedding", 1): 2,
    ("com.microsoft.EmbedLayerNormalization", 0): 2,
    ("com.microsoft.EmbedLayerNormalization", 1): 4,
}
"""For an op and its input that holds indices, the input that holds the lookup table."""
_NO_LIMIT = 1 << 15


class InputShapes:
    """An axis with no name goes by its input's, as in `x[0]`."""

    def __init__(
        self,
        inputs: Sequence[ir.Value],
        roles: Mapping[str, Role],
        feeds: Mapping[str, Array],
        dims: Mapping[str, int],
        others: Mapping[str, ir.Value],
        smallest: bool = False,
        has_past: bool = True,
    ) -> None:
        """`others` are the inputs of another model, which may have fixed some axes.

        With `smallest`, a free axis is that of one token in a batch of one.
        """
        self._inputs, self._roles, self._smallest = inputs, roles, smallest
        self._usual_past = _PAST * has_past
        self._axes = [
            (name, value, axis)
            for value in inputs
            for axis, name in enumerate(_dims(value))
            if isinstance(name, str)
        ]
        self._names = list(dict.fromkeys(name for name, *_ in self._axes))
        self._asked = {_spelled(name, self._names): _size(name, n) for name, n in dims.items()}
        self.sizes = dict(self._asked)
        for value in inputs:
            if (array := feeds.get(str(value.name))) is not None:
                self._learn(value, array)
        for name, value, axis in self._axes:
            fixed = _dims(others.get(str(value.name), value))[axis : axis + 1]
            if fixed and isinstance(fixed[0], int):
                self.sizes.setdefault(name, fixed[0])
        self.past = self._choose_the_rest()
        """How many tokens a cache holds."""

    def of(self, value: ir.Value) -> list[int]:
        if value.shape is None:
            raise ValueError(f"the input {value.name!r} has no shape: give it in an .npz file")
        return [dim if isinstance(dim, int) else self.sizes[dim] for dim in _dims(value)]

    def _choose_the_rest(self) -> int:
        """Returns the length of a decoder's cache. Its mask covers that and its new tokens."""
        tokens, masks = self._last_dims("ids", "positions"), self._last_dims("mask")
        caches = (name for name, value, axis in self._axes if axis > 1 and len(_dims(value)) == 4)
        cached = [name for name in caches if tokens and name not in (*tokens, *masks)]
        totals = [name for name in masks if cached and name not in tokens]
        for name, value, axis in self._axes:
            if name not in totals and not _is_formula(name, self._names):
                usual = self._usual_past if name in cached else self._usual(value, axis)
                self.sizes.setdefault(name, usual)
        past = self.sizes.get(cached[0], 0) if cached else 0
        for name, value, axis in self._axes:
            new = self.sizes.get(str(tokens[0]), tokens[0]) if tokens else _TOKENS
            total = past + new if name in totals and isinstance(new, int) else None
            size = _solved(name, self.sizes) or total or self._usual(value, axis)
            self.sizes.setdefault(name, size)
        return past

    def _last_dims(self, *kinds: str) -> list[int | str]:
        """Of the batched inputs that have one of these roles."""
        found = (_dims(v) for v in self._inputs if self._roles[str(v.name)].kind in kinds)
        return [shape[-1] for shape in found if len(shape) >= 2]

    def _usual(self, value: ir.Value, axis: int) -> int:
        rank, channels = len(_dims(value)), self._roles[str(value.name)].channels
        if axis == 0 and rank > 1:
            return 1 if self._smallest else _BATCH
        if axis == 1 and channels:
            return channels
        if channels or (rank == 4 and axis > 1):
            return _PIXELS
        return 1 if self._smallest else _TOKENS

    def _learn(self, value: ir.Value, array: Array) -> None:
        dims, given = _dims(value), f"the input {value.name!r} is {type_text(array)}"
        if value.shape is not None and len(dims) != array.ndim:
            raise ValueError(f"{given}, and the model takes {dims}")
        for dim, size in zip(dims, array.shape, strict=False):
            if isinstance(dim, str):
                if self._asked.get(dim, size) != size:
                    raise ValueError(f"{given}, and {dim!r} is also set to {self._asked[dim]}")
                self.sizes.setdefault(dim, size)
            elif dim != size:
                raise ValueError(f"{given}, and the model takes {dims}")


def _dims(value: ir.Value) -> list[int | str]:
    return [
        dim
        if isinstance(dim, int) and dim >= 0
        else getattr(dim, "value", None) or f"{value.name}[{axis}]"
        for axis, dim in enumerate(value.shape or ())
    ]


def _spelled(name: str, names: list[str]) -> str:
    alike = [known for known in names if known.lower().split() == name.lower().split()]
    if name not in names and len(alike) != 1:
        known = f"its inputs have {', '.join(map(repr, names))}" if names else "it has none"
        raise ValueError(f"the model has no dynamic axis {name!r}: {known}")
    return name if name in names else alike[0]


def _size(name: str, size: int) -> int:
    if not isinstance(size, int) or size < 0:
        raise ValueError(f"the size of {name!r} is {size!r}: give an integer from 0 on")
    return size


def _is_formula(name: str, names: list[str]) -> bool:
    return _solved(name, {other: _TOKENS for other in names if other != name}) is not None


def _solved(name: str, sizes: Mapping[str, int]) -> int | None:
    """For a name such as `past + tokens`."""
    with contextlib.suppress(ValueError):
        size = ir.SymbolicDim(name).evaluate(dict(sizes))
        return size if isinstance(size, int) else None
    return None


class Role(NamedTuple):
    kind: Literal["numbers", "counts", "ids", "positions", "mask", "text"]
    limit: int = _NO_LIMIT
    """The rows of the smallest table that it indexes."""
    channels: int | None = None
    """Those that a convolution expects of it."""


def roles_of(inputs: Sequence[ir.Value], model: ir.Model) -> dict[str, Role]:
    """Found from the nodes that read each, or else from its name.

    Beside token ids, other integers are taken for masks and flags, for which 0 and 1 will do.
    """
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
    limits = rows(_MOVES) or [(n + 1) // 2 for n in rows(_BEFORE_LOOKUP)]
    readers = _readers(value, model, _BEFORE_COS_SIN)
    feeds_cos_sin = not limits and any(kind_of(node) in ("Cos", "Sin") for node, _ in readers)
    rotates = any("Rotary" in node.op_type for node, _ in _readers(value, model, _MOVES))
    if feeds_cos_sin or rotates or "position" in name:
        return Role("positions", min(limits, default=_NO_LIMIT))
    if limits or dtype.bitwidth == 8:
        return Role("ids", min([*limits, int(dtype.max) + 1]), _channels(value, model))
    return Role("counts")


def _channels(value: ir.Value, model: ir.Model) -> int | None:
    for node, index in _readers(value, model, _BEFORE_CONV):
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
