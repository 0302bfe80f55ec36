"""The least time that a problem can take at a target's peak rates."""

from __future__ import annotations

import math
from typing import Any, Literal

import msgspec

from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.schedule import Variant
from opgraft.lowering.decode_attention.cache import cache_of
from opgraft.lowering.descriptor import Target
from opgraft.lowering.footprint.results import result_sizes, rows_per_channel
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
    variant: Variant, problem: Problem[Any], result_bytes: int, target: Target
) -> Roofline | None:
    """None if the descriptor has neither rate."""
    limits, operands = target.limits, problem.operands
    sizes = ((o.element_bytes, *(size or 0 for size in o.shape)) for o in operands.values())
    moved = result_bytes + sum(map(math.prod, sizes))
    elements = sum(map(math.prod, result_sizes(problem, problem.tokens or 0)))
    if isinstance(problem.attrs, LinearAttrs):
        terms = rows_per_channel(problem) * variant.params.get("terms", 1)
        operations = 2 * elements * terms * (operands["x"].shape[-1] or 0)
    elif isinstance(problem.attrs, PointwiseConvAttrs):
        operations = 2 * elements * (operands["weight"].shape[1] or 0)
    elif isinstance(problem.attrs, DecodeAttentionAttrs):
        cache = cache_of(problem)
        queries = elements // cache.value_width
        operations = 2 * queries * cache.length * (cache.width + cache.value_width)
    else:
        operations = _OPERATIONS_PER_ELEMENT * elements

    on_matrix_units = variant.kernel in _ON_MATRIX_UNITS and target.kernels != "cpu"
    narrow = operands["x"].dtype != "fp32"
    rate = limits.matrix_tflops if on_matrix_units and narrow else limits.fp32_tflops
    memory_us = moved / limits.bandwidth_gb_s / 1e3 if limits.bandwidth_gb_s else None
    arithmetic_us = operations / rate / 1e6 if rate else None
    if memory_us is None and arithmetic_us is None:
        return None
    least_us = max(memory_us or 0, arithmetic_us or 0)
    bound: Literal["memory", "arithmetic"] = "memory" if least_us == memory_us else "arithmetic"
    return Roofline(moved, operations, memory_us, arithmetic_us, least_us, bound)
