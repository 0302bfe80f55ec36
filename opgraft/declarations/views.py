"""Real tensors as kernels see them. Strides count elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.fused.epilogue import operand_names
from opgraft.ir.fused.linear import Layer, LayerNames
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.types import ELEMENT_TYPES


class Matrix(NamedTuple):
    """Its leading axes are folded into rows."""

    dtype: str
    rows: int
    cols: int
    row_stride: int
    col_stride: int

    @classmethod
    def fold(cls, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Matrix | None:
        """None if no single stride steps through the leading axes.

        A lone row or column gets a stride of 0, so that it broadcasts.
        """
        axes = zip(shape[:-1], strides[:-1], strict=True)
        leading = [(size, stride) for size, stride in axes if size != 1]
        if any(outer != size * stride for (_, outer), (size, stride) in pairwise(leading)):
            return None
        cols = shape[-1] if shape else 1
        row_stride = leading[-1][1] if leading else 0
        return cls(dtype, math.prod(shape[:-1]), cols, row_stride, strides[-1] if cols > 1 else 0)

    @classmethod
    def contiguous(cls, dtype: str, shape: Sequence[int]) -> Matrix:
        rows, cols = math.prod(shape[:-1]), shape[-1]
        return cls(dtype, rows, cols, cols if rows > 1 else 0, 1 if cols > 1 else 0)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    @property
    def bits(self) -> int:
        return ELEMENT_TYPES[self.dtype].bits

    @property
    def stride(self) -> int | None:
        """From each element to the next, if that is the same throughout."""
        if self.cols == 1:
            return self.row_stride
        is_even = self.rows == 1 or self.row_stride == self.cols * self.col_stride
        return self.col_stride if is_even else None

    @property
    def flat_strides(self) -> tuple[int, int, int]:
        """The columns and both strides, by which a row-major position is found."""
        return self[2:] if self.stride is None else (1, self.stride, 0)

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.dtype, self.cols, self.rows, self.col_stride, self.row_stride)


class Strided(NamedTuple):
    """Its last axis is the channels, and the others number its rows."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def matrix(self) -> Matrix:
        """Its last two axes."""
        (rows, cols), (row_stride, col_stride) = self.shape[-2:], self.strides[-2:]
        return Matrix(self.dtype, rows, cols, row_stride, col_stride)

    def with_channels_last(self, axis: int) -> Strided:
        order = [*range(axis), *range(axis + 1, len(self.shape)), axis]
        return Strided(self.dtype, *(tuple(part[i] for i in order) for part in self[1:]))


Views = Mapping[str, Strided | Matrix]
"""The operands and then the results."""


def with_shared_rows(lead: Strided, *others: Strided) -> list[Strided]:
    """All on the leading axes of `lead`, in its memory order, with as few axes as they allow."""
    rank = len(lead.shape) - 1
    tensors, axes = (lead, *others), list[tuple[int, list[int]]]()
    for axis in sorted(range(rank), key=lambda axis: -lead.strides[axis]):
        if (size := lead.shape[axis]) == 1:
            continue
        strides = [_stride(tensor, axis - rank - 1) for tensor in tensors]
        if axes and axes[-1][1] == [size * stride for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, strides))
    axes = axes or [(1, [0] * len(tensors))]
    sizes = [size for size, _ in axes]
    return [
        Strided(t.dtype, (*sizes, t.shape[-1]), (*(s[index] for _, s in axes), t.strides[-1]))
        for index, t in enumerate(tensors)
    ]


def _stride(tensor: Strided, axis: int) -> int:
    """Zero where it broadcasts. `axis` counts from the end."""
    return tensor.strides[axis] if -axis <= len(tensor.shape) and tensor.shape[axis] != 1 else 0


def on_four_axes(attrs: DecodeAttentionAttrs, tensors: Mapping[str, Strided]) -> dict[str, Strided]:
    """Batch, heads, tokens and one more. An axis that broadcasts has a stride of 0."""

    def view(name: str, tensor: Strided) -> Strided:
        if name == "position" and attrs.by_row:
            (batch, tokens, *_), (row, step, *_) = (*tensor.shape, 1), (*tensor.strides, 0)
            tensor = Strided(tensor.dtype, (batch, 1, 1, tokens), (row, 0, 0, step))
        missing = 4 - len(tensor.shape)
        shape, strides = (1,) * missing + tensor.shape, (0,) * missing + tensor.strides
        if name in ("keys", "values"):
            shape, strides = attrs.heads_first(shape), attrs.heads_first(strides)
        steps = tuple(step * (size != 1) for size, step in zip(shape, strides, strict=True))
        return Strided(tensor.dtype, shape, steps)

    return {name: view(name, tensor) for name, tensor in tensors.items()}


def as_layer(attrs: PointwiseConvAttrs) -> tuple[Layer, LayerNames]:
    layer = Layer(attrs.dtype, "out_in", attrs.bias, epilogue=attrs.epilogue)
    bias = "bias" if attrs.bias else None
    return layer, LayerNames(["weight"], bias, operand_names(attrs.epilogue), "out")


def as_product(tensors: Mapping[str, Strided]) -> dict[str, Strided]:
    """Images get a row for each pixel, and the weight is [out, in]. Vectors stay as they are."""
    weight = tensors["weight"]
    images = [
        "out",
        *(n for n, t in tensors.items() if len(t.shape) > 1 and n not in ("weight", "out")),
    ]
    rows = with_shared_rows(*(tensors[name].with_channels_last(1) for name in images))
    matrix = Strided(weight.dtype, weight.shape[:2], weight.strides[:2])
    return {**tensors, **dict(zip(images, rows, strict=True)), "weight": matrix}
