"""What each input of a model stands for, and sizes for its dynamic axes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir

from opgraft.hosts.onnx.attention import GROUP_QUERY
from opgraft.hosts.onnx.nodes import attribute, constant_tensor, input_of, kind_of
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.verify.compare import Array, type_text

Axes = Literal["usual", "smallest", "no cache", "prompt", "step"]
_BATCH, _TOKENS, _PAST, _PIXELS = 2, 8, 3, 64
_PROMPT = 27
"""Enough tokens for the kernels that take a long prompt."""
_COUNTS: dict[tuple[str, int], Literal["starts", "lengths", "lasts", "total"]] = {
    ("TensorScatter", 2): "starts",
    ("Attention", 6): "lengths",
    (GROUP_QUERY, 5): "lasts",
    (GROUP_QUERY, 6): "total",
}
_CACHES = {
    ("Concat", 0): 0,
    ("TensorScatter", 0): 0,
    ("Attention", 4): 1,
    ("Attention", 5): 2,
    (GROUP_QUERY, 3): 1,
    (GROUP_QUERY, 4): 2,
}
"""For an op and its input that is a cache, the result that is that cache afterwards."""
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
    (GROUP_QUERY, 9): 7,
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
        axes: Axes = "usual",
        smallest: bool = False,
    ) -> None:
        """`others` are the inputs of another model, which may have fixed some axes.

        With `smallest`, a free axis is that of one token in a batch of one.
        """
        self._inputs, self._roles, self._smallest = inputs, roles, smallest or axes == "smallest"
        self._caches = {v: cache for v in inputs if (cache := roles[str(v.name)].cache)}
        self._mode, self._batch = axes, 1 if self._smallest else _BATCH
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
        self.past, self.tokens = self._choose_the_rest()
        """How many tokens a cache holds, and how many are new."""

    def of(self, value: ir.Value) -> list[int]:
        if value.shape is None:
            raise ValueError(f"the input {value.name!r} has no shape: give it in an .npz file")
        return [dim if isinstance(dim, int) else self.sizes[dim] for dim in _dims(value)]

    def _choose_the_rest(self) -> tuple[int, int]:
        """A decoder's mask covers its cache and its new tokens."""
        tokens, masks = self._last_dims("ids", "positions"), self._last_dims("mask")
        if self._caches and not tokens:
            floats = (v for v in self._inputs if self._roles[str(v.name)] == Role("numbers"))
            tokens = [_dims(value)[-2] for value in floats if len(_dims(value)) > 2]
        for name, value, axis in self._axes:
            if value in self._caches and axis in self._caches[value].sizes:
                self.sizes.setdefault(name, self._caches[value].sizes[axis])
        lengths = [_dims(value)[2] for value in self._caches] or [
            name
            for name, value, axis in self._axes
            if axis > 1 and len(_dims(value)) == 4 and tokens and name not in (*tokens, *masks)
        ]
        new, held = self._counts(tokens[0] if tokens else _TOKENS)
        is_fixed = any(cache.op == "TensorScatter" for cache in self._caches.values())
        totals = [name for name in masks if lengths and name not in (*tokens, *lengths)]
        for name, value, axis in self._axes:
            if name not in totals and not _is_formula(name, self._names):
                usual = (
                    held + (new + 2) * is_fixed
                    if name in lengths
                    else new
                    if name in tokens and lengths
                    else None
                )
                self.sizes.setdefault(name, self._usual(value, axis) if usual is None else usual)
        length = self._size(lengths[0], 0) if lengths else 0
        is_fixed |= bool(lengths) and isinstance(lengths[0], int)
        past = max(min(held, length - new), 0) if is_fixed else length
        for name, value, axis in self._axes:
            size = _solved(name, self.sizes) or (past + new if name in totals else None)
            self.sizes.setdefault(name, size or self._usual(value, axis))
        return past, new

    def _counts(self, tokens: int | str) -> tuple[int, int]:
        """Of the new tokens and of those before them. A step looks back past any window."""
        caches = self._caches.values()
        room = min((cache.positions for cache in caches), default=_NO_LIMIT) - 1
        lengths = (n for value in self._caches if isinstance(n := _dims(value)[2], int))
        prompt = min(_PROMPT, room, *(length - 1 for length in lengths))
        usual = {"prompt": prompt, "step": 1}.get(self._mode, 1 if self._smallest else _TOKENS)
        new = self._size(tokens, min(usual, room))
        if self._mode == "step":
            windows = (cache.window + 2 for cache in caches if cache.window + 2 < room)
            return new, max([prompt, *windows])
        if self._mode in ("prompt", "no cache"):
            return new, 0
        if new > 1 and (
            rows := [_dims(v)[0] for v, own in self._caches.items() if own.op == GROUP_QUERY]
        ):
            # It takes several tokens after a past only for one row.
            self._batch = self._size(rows[0], 1)
            return new, _PAST * (self._batch == 1)
        return new, _PAST

    def _size(self, dim: int | str, default: int) -> int:
        return dim if isinstance(dim, int) else self.sizes.get(dim, default)

    def _last_dims(self, *kinds: str) -> list[int | str]:
        """Of the batched inputs that have one of these roles."""
        found = (_dims(v) for v in self._inputs if self._roles[str(v.name)].kind in kinds)
        return [shape[-1] for shape in found if len(shape) >= 2]

    def _usual(self, value: ir.Value, axis: int) -> int:
        rank, channels = len(_dims(value)), self._roles[str(value.name)].channels
        if self._roles[str(value.name)].kind in _COUNTS.values():
            return 1 if axis or self._roles[str(value.name)].kind == "total" else self._batch
        if axis == 0 and rank > 1:
            return self._batch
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


class Cache(NamedTuple):
    """What an attention's node says of one."""

    op: str
    sizes: Mapping[int, int]
    """Of its heads and channels, which a file may give only names."""
    window: int
    positions: int


def caches_of(model: ir.Model) -> dict[str, str]:
    """For each input that is a cache, the value that is that cache afterwards."""
    return {
        str(value.name): str(node.outputs[result].name)
        for value in model.graph.inputs
        for node, index in value.uses()
        if (result := _CACHES.get((kind_of(node), index), len(node.outputs))) < len(node.outputs)
    }


def _cache(node: ir.Node, index: int, shapes: Shapes) -> Cache:
    kind, result = kind_of(node), _CACHES[kind_of(node), index]
    like = node.outputs[result] if 0 < result < len(node.outputs) else node.inputs[1]
    sizes = {
        a: n for a, n in enumerate(shapes.sizes_of(like) or ()) if a % 2 and isinstance(n, int)
    }
    positions = _rows(node, 9) if input_of(node, 7) else None
    return Cache(kind, sizes, attribute(node, "local_window_size", 0), positions or _NO_LIMIT)


class Role(NamedTuple):
    kind: Literal[
        "numbers",
        "counts",
        "ids",
        "positions",
        "mask",
        "text",
        "starts",
        "lengths",
        "lasts",
        "total",
    ]
    limit: int = _NO_LIMIT
    """The rows of the smallest table that it indexes."""
    channels: int | None = None
    """Those that a convolution expects of it."""
    cache: Cache | None = None


def roles_of(inputs: Sequence[ir.Value], model: ir.Model) -> dict[str, Role]:
    """Found from the nodes that read each, or else from its name.

    Beside token ids, other integers are taken for masks and flags, for which 0 and 1 will do.
    """
    shapes = functools.cache(lambda: Shapes(model))
    roles = {str(value.name): _role_of(value, model, shapes) for value in inputs}
    if any(role.kind == "ids" for role in roles.values()):
        return {name: Role("mask") if r.kind == "counts" else r for name, r in roles.items()}
    return roles


def _role_of(value: ir.Value, model: ir.Model, shapes: Callable[[], Shapes]) -> Role:
    dtype, name = value.dtype or ir.DataType.FLOAT, str(value.name).lower()
    for node, index in _readers(
        value, model, ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
    ):
        if count := _COUNTS.get((kind_of(node), index)):
            return Role(count)
        is_other_concat = kind_of(node) == "Concat" and not (
            attribute(node, "axis") in (2, -2) and node.outputs[0].is_graph_output()
        )
        if (
            (kind_of(node), index) in _CACHES
            and len(value.shape or ()) == 4
            and not is_other_concat
        ):
            return Role("numbers", cache=_cache(node, index, shapes()))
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
    rotates = any(
        "Rotary" in node.op_type or kind_of(node) == GROUP_QUERY
        for node, _ in _readers(value, model, _MOVES)
    )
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
