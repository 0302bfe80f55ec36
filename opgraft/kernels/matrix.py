"""A real tensor as kernels see it: its leading axes folded into rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Matrix(NamedTuple):
    """Strides count elements."""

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
    def transposed(self) -> Matrix:
        return Matrix(self.dtype, self.cols, self.rows, self.col_stride, self.row_stride)
