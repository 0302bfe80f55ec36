"""Where a call's tensors lie in the two storage buffers: one of operands, and one of results.

Two buffers serve any number of tensors, and WebGPU promises only eight.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from opgraft.declarations.views import Matrix
from opgraft.ir.schedule import QUAD
from opgraft.ir.types import element_bytes

_ALIGNMENT = 16


class Tensor(msgspec.Struct, frozen=True):
    """Its channels are padded with zeros to whole quads. Its other axes number the rows."""

    dtype: str
    shape: tuple[int, ...]
    channel_axis: int = -1
    role: str = "tokens"
    """`tokens`: an operand whose rows are tokens. `fixed`: any other operand. Or `result`."""
    rows_innermost: bool = False
    """Whether it lies as [quad, row, 4], and not as [row, quad, 4]."""
    corner: tuple[int, ...] = ()
    """If it is a part of the caller's tensor: its first index along each axis."""
    offset: int = 0
    """In bytes."""

    @classmethod
    def of(cls, matrix: Matrix, role: str = "tokens", channel_axis: int = -1) -> Tensor:
        return cls(matrix.dtype, (matrix.rows, matrix.cols), channel_axis, role)

    @property
    def row_axes(self) -> list[int]:
        rank = len(self.shape)
        return [axis for axis in range(rank) if axis != self.channel_axis % rank]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[axis] for axis in self.row_axes)

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def quads(self) -> int:
        return -(-self.channels // QUAD)

    @property
    def end(self) -> int:
        size = self.rows * self.quads * QUAD * element_bytes(self.dtype)
        return self.offset + size + -size % _ALIGNMENT


Tensors = Mapping[str, Tensor]


def buffer_bytes(tensors: Tensors) -> tuple[int, int]:
    """Of the operands' buffer, and of the results'. A buffer may not be empty."""
    operands = max(_ALIGNMENT, *(t.end for t in tensors.values() if t.role != "result"))
    return operands, max(t.end for t in tensors.values() if t.role == "result")


def pieces(tensors: Tensors, limit: int) -> Iterator[Tensors]:
    """Places them. The tokens are halved until each buffer has at most `limit` bytes."""
    placed, ends = {}, {False: 0, True: 0}
    for name, tensor in tensors.items():
        corner = tensor.corner or (0,) * len(tensor.shape)
        placed[name] = replace(tensor, corner=corner, offset=ends[tensor.role == "result"])
        ends[tensor.role == "result"] = placed[name].end
    if max(ends.values()) <= limit:
        yield placed
    elif axes := _token_axes(placed):
        for second in (False, True):
            halves = {name: _half(placed[name], axis, second) for name, axis in axes.items()}
            yield from pieces(placed | halves, limit)
    else:
        needed = f"it needs a storage buffer of {max(ends.values())} bytes"
        raise ValueError(f"{needed}, and maxStorageBufferBindingSize is {limit}")


def _token_axes(tensors: Tensors) -> dict[str, int]:
    """The longest axis that all results share, in each tensor that does not broadcast along it."""
    moving = {name: t for name, t in tensors.items() if t.role != "fixed"}
    results = {name for name, t in tensors.items() if t.role == "result"}
    longest, found = 1, {}
    for back in range(1, max(len(t.shape) for t in moving.values())):
        axes = {name: t.row_axes[-back] for name, t in moving.items() if back < len(t.shape)}
        axes = {name: axis for name, axis in axes.items() if moving[name].shape[axis] > 1}
        sizes = {moving[name].shape[axis] for name, axis in axes.items()}
        if results <= axes.keys() and len(sizes) == 1 and max(sizes) > longest:
            longest, found = max(sizes), axes
    return found


def _half(tensor: Tensor, axis: int, second: bool) -> Tensor:
    shape, corner, first = [*tensor.shape], [*tensor.corner], tensor.shape[axis] // 2
    shape[axis] = shape[axis] - first if second else first
    corner[axis] += first * second
    return replace(tensor, shape=tuple(shape), corner=tuple(corner))
