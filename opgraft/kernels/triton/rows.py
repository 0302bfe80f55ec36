"""Rows of an operand, as pointers to their starts."""

from typing import NamedTuple

import triton
import triton.language as tl


class Rows(NamedTuple):
    """A tile's rows of one operand, each running along the input channels."""

    starts: tl.tensor
    exist: tl.tensor
    stride: tl.tensor


@triton.jit
def load(rows: Rows, k: tl.tensor, end: tl.constexpr, eviction: tl.constexpr) -> tl.tensor:
    mask = rows.exist
    if tl.constexpr(end) % k.numel:
        mask = mask & (k < end)
    return tl.load(rows.starts + k.to(tl.int64) * rows.stride, mask, 0.0, eviction_policy=eviction)


@triton.jit
def with_new_axes(rows: Rows, axes: tl.constexpr) -> Rows:
    return Rows(tl.expand_dims(rows.starts, axes), tl.expand_dims(rows.exist, axes), rows.stride)
