"""Sizes for the dynamic axes of a model's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from opgraft.verify.compare import Array, type_text
from opgraft.verify.onnx.roles import Role

_BATCH, _TOKENS, _PAST, _PIXELS = 2, 8, 3, 64


class InputShapes:
    """An axis with no name goes by its input's, as in `x[0]`."""

    def __init__(
        self,
        inputs: Sequence[ir.Value],
        roles: Mapping[str, Role],
        feeds: Mapping[str, Array],
        dims: Mapping[str, int],
        twins: Mapping[str, ir.Value],
        smallest: bool = False,
        has_past: bool = True,
    ) -> None:
        """`twins` are the inputs of another model, which may have fixed some axes.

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
            fixed = _dims(twins.get(str(value.name), value))[axis : axis + 1]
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
