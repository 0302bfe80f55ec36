"""Matches `alpha * (x @ weight) + beta * addend`, where the weight is a stored matrix.

With a 16-bit `x` and an fp32 result it is a router.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.linear import Layer, Linear, LinearAttrs, Router, RouterAttrs
from opgraft.ir.op import Op
from opgraft.ir.types import as_kernel_dtype, type_of
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import (
    constant_of,
    is_stored,
    only_user,
    other_operand,
    producer,
    rounded_result,
    unwidened,
)


@dataclass(frozen=True)
class MatchLinear(MatchPass):
    name = "match-linear"
    pattern = "linear"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        # A batch of matrices is attention or a stack of experts, not a linear layer.
        if not isinstance(anchor, core.Matmul) or type_of(anchor.rhs).rank != 2:
            return None
        if not is_stored(anchor.rhs):
            if type_of(anchor.rhs).shape[0] == 1:
                return None  # An outer product, such as RoPE's positions times frequencies.
            raise NearMiss("its right operand is computed in the graph, not a stored weight")
        require_kernel_dtype(anchor.result)

        weight, transposed = _stored_matrix(anchor.rhs)
        result, addend, scales = _scales_and_bias(anchor)
        layer = Layer(
            dtype=as_kernel_dtype(type_of(result).dtype),
            weight_axes="out_in" if transposed else "in_out",
            addend=addend is not None,
            alpha=scales.alpha,
            beta=scales.beta,
        )
        operands = [unwidened(value) for value in (anchor.lhs, weight, addend) if value]
        if layer.dtype == "fp32" != type_of(operands[0]).dtype:
            return Match(Router, RouterAttrs((layer,)), operands, [result])
        return Match(Linear, LinearAttrs((layer,)), operands, [result])


def _stored_matrix(matrix: SSAValue) -> tuple[SSAValue, bool]:
    """The weight before it was widened and transposed, and whether it was transposed."""
    transposed = False
    while transpose := producer(matrix := unwidened(matrix), core.Transpose):
        matrix, transposed = transpose.input, transposed ^ (transpose.attrs.axes == (1, 0))
    return matrix, transposed


def _scales_and_bias(matmul: core.Matmul) -> tuple[SSAValue, SSAValue | None, core.Scales]:
    """Takes in the constant scales, the bias and the rounding that follow the matmul."""
    result: SSAValue = matmul.result
    addend, alpha, beta = matmul.addend, matmul.attrs.alpha, matmul.attrs.beta
    while (step := only_user(result, (core.Mul, core.Add))) and step.type == result.type:
        other = other_operand(step, result)
        factor = constant_of(other)
        if isinstance(step, core.Mul) and factor and _in_range(alpha * factor, beta * factor):
            alpha, beta = alpha * factor, beta * factor
        elif isinstance(step, core.Add) and addend is None and _is_bias(other, step):
            addend, beta = other, 1.0
        else:
            break
        result = step.result
    return rounded_result(result), addend, core.Scales(alpha, beta if addend else 1.0)


def _in_range(*scales: float) -> bool:
    """Kernels hold scales in fp32, where a product of several must not vanish or overflow."""
    return all(2.0**-64 <= abs(scale) <= 2.0**64 for scale in scales)


def _is_bias(value: SSAValue, add: core.Binary) -> bool:
    return is_stored(value) and type_of(value).is_per_channel(add.type.shape[-1])
