"""A real tensor for the kernels that step through several leading axes."""

from __future__ import annotations

import math
from typing import NamedTuple


class Strided(NamedTuple):
    """Its last axis is the channels, and the others number its rows. Strides count elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def with_channels_last(self, axis: int) -> Strided:
        order = [*range(axis), *range(axis + 1, len(self.shape)), axis]
        return Strided(self.dtype, *(tuple(part[i] for i in order) for part in self[1:]))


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
