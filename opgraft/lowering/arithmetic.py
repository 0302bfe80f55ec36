"""The arithmetic of any fused op, counted from its expansion."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.types import Dim, type_of

SizeOf = Callable[[Dim], int]


class Arithmetic(NamedTuple):
    products: int
    """Of matmuls, convolutions and attentions. A multiply-add counts as two operations."""
    elementwise: int
    """One for each element that a step computes or sums. Casts and copies count as none."""


def arithmetic_of(ops: Iterable[Operation], size_of: SizeOf) -> Arithmetic:
    def count(value: SSAValue, axes: slice = slice(None)) -> int:
        return math.prod(map(size_of, type_of(value).shape[axes]))

    last, products, elementwise = slice(-1, None), 0, 0
    for op in ops:
        match op:
            case core.Matmul():
                products += 2 * count(op.result) * count(op.lhs, last)
            case core.Conv():
                products += 2 * count(op.result) * count(op.operands[1], slice(1, None))
            case core.Attention():
                query, keys = op.operands[:2]
                products += 2 * (count(query) + count(op.result)) * count(keys, slice(2, 3))
            case core.Reduction() | core.Variance():
                elementwise += count(op.input)
            case core.Elementwise() | core.Binary():
                elementwise += count(op.result)
    return Arithmetic(products, elementwise)
