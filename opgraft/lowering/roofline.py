"""An op's arithmetic, and the least time that it can take at a target's peak rates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import msgspec
from xdsl.ir import Operation, SSAValue

from opgraft.declarations.kernel import Kernel
from opgraft.declarations.linear.triton import SplitTerms
from opgraft.declarations.problem import Problem
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.types import Dim, element_bytes, type_of
from opgraft.targets.schema import Target

_OPERATIONS_PER_ELEMENT = 4
"""Of a norm or a rotation, roughly."""
SizeOf = Callable[[Dim], int]


class Roofline(msgspec.Struct, frozen=True):
    """Each operand is read once and each result written once. It is a floor, not a prediction."""

    bytes: int
    operations: int
    memory_us: float | None
    arithmetic_us: float | None
    """Each is None if the descriptor lacks its rate."""
    least_us: float
    bound: Literal["memory", "arithmetic"]


def roofline(
    op: FusedOp[Any], kernel: Kernel, problem: Problem[Any], target: Target
) -> Roofline | None:
    """For an op of fixed sizes. None if the descriptor has neither rate."""
    results = [*map(type_of, op.results[: len(op.results) - len(op.updates)])]
    elements = [math.prod(map(int, result.shape)) for result in results]
    sizes = (
        (op.share_read(name, problem.tokens or 0), o.element_bytes, *(n or 0 for n in o.shape))
        for name, o in problem.operands.items()
    )
    moved = round(sum(map(math.prod, sizes)))
    moved += sum(element_bytes(r.dtype) * n for r, n in zip(results, elements, strict=True))
    with op.expanded() as (steps, _):
        products = arithmetic_of(steps, int).products
    terms = kernel.terms if isinstance(kernel, SplitTerms) else 1
    operations = products * terms or _OPERATIONS_PER_ELEMENT * sum(elements)
    on_matrix_units = kernel.on_matrix_units and suits_matrix_units(op, target)
    limits = target.limits
    rate = limits.matrix_tflops if on_matrix_units else limits.fp32_tflops
    return floor_of(moved, operations, limits.bandwidth_gb_s, rate)


def suits_matrix_units(op: FusedOp[Any], target: Target) -> bool:
    """Whether the products in it could run at `matrix_tflops`."""
    return target.kernels != "cpu" and type_of(op.operands[0]).dtype != "fp32"


def floor_of(
    moved: int, operations: int, bandwidth_gb_s: float | None, tflops: float | None
) -> Roofline | None:
    memory_us = moved / bandwidth_gb_s / 1e3 if bandwidth_gb_s else None
    arithmetic_us = operations / tflops / 1e6 if tflops else None
    if memory_us is None and arithmetic_us is None:
        return None
    least_us = max(memory_us or 0, arithmetic_us or 0)
    bound: Literal["memory", "arithmetic"] = "memory" if least_us == memory_us else "arithmetic"
    return Roofline(moved, operations, memory_us, arithmetic_us, least_us, bound)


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
            case core.Matmul() | core.IndexedMatmul():
                products += 2 * count(op.result) * count(op.operands[0], last)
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
