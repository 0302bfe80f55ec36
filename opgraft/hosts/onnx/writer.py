"""Writes ONNX nodes, in any opset from 11 on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx.nodes import ONNX_DTYPES, Names
from opgraft.ir.types import Dim, Shape, without_unit_dims

_AXES_INPUT_OPSET, _ALLOWZERO_OPSET = 13, 14


@dataclass(frozen=True)
class Writer:
    opset: int
    names: Names
    insert: Callable[[ir.Node], object]

    def nodes(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        outputs: int,
        domain: str,
        **attributes: Any,
    ) -> ir.Node:
        name = self.names.fresh(f"opgraft_{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self.names.fresh(f"{name}_out")
        self.insert(node)
        return node

    def node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.nodes(op_type, inputs, 1, "", **attributes).outputs[0]

    def integers(self, numbers: int | Sequence[int]) -> ir.Value:
        return self.node("Constant", value=ir.Tensor(np.array(numbers, np.int64)))

    def number(self, number: float, dtype: str) -> ir.Value:
        return self.node("Constant", value=ir.Tensor(np.array(number, ONNX_DTYPES[dtype].numpy())))

    def cast(self, value: ir.Value, dtype: str) -> ir.Value:
        return self.node("Cast", value, to=int(ONNX_DTYPES[dtype]))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        return self.node("Slice", value, *(self.integers([n]) for n in (start, stop, axis, step)))

    def vector(self, sizes: Sequence[int | tuple[ir.Value, int]]) -> ir.Value:
        """Each size is a number, or that of one axis of a value."""
        if all(isinstance(size, int) for size in sizes):
            return self.integers([size for size in sizes if isinstance(size, int)])
        parts = [
            self.integers([size])
            if isinstance(size, int)
            else self.node("Gather", self.node("Shape", size[0]), self.integers([size[1]]))
            for size in sizes
        ]
        return self.node("Concat", *parts, axis=0)

    def reshape(self, value: ir.Value, source: Shape, shape: Shape) -> ir.Value:
        """Sizes come from the value itself: 0 copies an axis, and -1 takes what is left."""
        if source == shape:
            return value
        dynamic = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
        # Such a size is computed, and if it were 0, that would be read as "copy this axis".
        moved = not all(_stays(source, shape, axis) for axis in dynamic)
        before, after = without_unit_dims(source), without_unit_dims(shape)
        if moved and len(before) == len(after) and all(map(_may_become, before, after)):
            squeezed = self.reshape(self._on_unit_axes("Squeeze", value, source), before, after)
            return self._on_unit_axes("Unsqueeze", squeezed, shape)
        sizes: list[int | tuple[ir.Value, int]] = []
        for axis, dim in enumerate(shape):
            if isinstance(dim, int):
                sizes.append(dim)
            elif _stays(source, shape, axis):
                sizes.append(0)
            else:
                sizes.append((value, source.index(dim)) if source.count(dim) == 1 else -1)
        if moved and -1 not in sizes and self.opset >= _ALLOWZERO_OPSET:
            sizes = [(value, axis) if size == 0 else size for axis, size in enumerate(sizes)]
            return self.node("Reshape", value, self.vector(sizes), allowzero=1)
        return self.node("Reshape", value, self.vector(sizes))

    def _on_unit_axes(self, op_type: str, value: ir.Value, shape: Shape) -> ir.Value:
        if not (axes := [axis for axis, size in enumerate(shape) if size == 1]):
            return value
        if self.opset < _AXES_INPUT_OPSET:
            return self.node(op_type, value, axes=axes)
        return self.node(op_type, value, self.integers(axes))


def _may_become(old: Dim, new: Dim) -> bool:
    return old == new or (not isinstance(old, int) and isinstance(new, int))


def _stays(source: Shape, shape: Shape, axis: int) -> bool:
    """Two axes of one name can differ in size, so each must be the same one among them."""
    dim = shape[axis]
    return source[axis : axis + 1] == (dim,) and source[:axis].count(dim) == shape[:axis].count(dim)


def can_reshape(source: Shape, shape: Shape) -> bool:
    """ONNX infers one size at most, and takes a size of 0 to mean a copy."""
    inferred = [
        dim
        for axis, dim in enumerate(shape)
        if not isinstance(dim, int) and not _stays(source, shape, axis) and source.count(dim) != 1
    ]
    return source == shape or (len(inferred) <= 1 and 0 not in shape)
