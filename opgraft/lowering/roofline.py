"""The least time that a problem can take at a target's peak rates."""

from __future__ import annotations

import math
from typing import Any, Literal

import msgspec

from opgraft.ir.fused import FusedOp
from opgraft.ir.schedule import Variant
from opgraft.ir.types import ELEMENT_BYTES, type_of
from opgraft.lowering.arithmetic import arithmetic_of
from opgraft.lowering.descriptor import Target
from opgraft.lowering.problem import Problem

_ON_MATRIX_UNITS = ("matrix_units", "split_terms", "conv_pixels", "bank_groups", "attend")
_OPERATIONS_PER_ELEMENT = 4
"""Of a norm or a rotation, roughly."""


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
    op: FusedOp[Any], variant: Variant, problem: Problem[Any], target: Target
) -> Roofline | None:
    """For an op of fixed sizes. None if the descriptor has neither rate."""
    results = [*map(type_of, op.results[: len(op.results) - len(op.updates)])]
    elements = [math.prod(map(int, result.shape)) for result in results]
    sizes = ((o.element_bytes, *(n or 0 for n in o.shape)) for o in problem.operands.values())
    moved = sum(map(math.prod, sizes))
    moved += sum(ELEMENT_BYTES[r.dtype] * n for r, n in zip(results, elements, strict=True))
    with op.expanded() as (steps, _):
        products = arithmetic_of(steps, int).products
    terms = variant.params.get("terms", 1)
    operations = products * terms or _OPERATIONS_PER_ELEMENT * sum(elements)
    on_matrix_units = variant.kernel in _ON_MATRIX_UNITS and suits_matrix_units(op, target)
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
