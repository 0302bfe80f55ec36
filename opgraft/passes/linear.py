"""Matches `alpha * (x @ weight) + beta * addend`, where the weight is a stored matrix.

With a dense weight, a 16-bit `x` and an fp32 result it is a router.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.linear import Layer, Linear, LinearAttrs, Router, RouterAttrs
from opgraft.ir.op import Op
from opgraft.ir.types import Shape, type_of
from opgraft.ir.weights import DENSE, Quantised
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import (
    constant_of,
    dequantized,
    is_stored,
    kernel_dtype,
    look_through,
    only_user,
    other_operand,
    producer,
    rounded_result,
    unwidened,
    users,
)


@dataclass(frozen=True)
class MatchLinear(MatchPass):
    name = "match-linear"
    pattern = "linear"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        # A batch of matrices is attention or a stack of experts, not a linear layer.
        if not isinstance(anchor, core.Matmul) or type_of(anchor.rhs).rank != 2:
            return None
        weight, transposed = _stored_matrix(anchor.rhs)
        quantised = dequantized(anchor)
        if not quantised and not is_stored(anchor.rhs):
            # An outer product, such as RoPE's positions times frequencies, is no layer. Of a
            # quantised weight that it could not read, the importer has said why.
            if type_of(anchor.rhs).shape[0] == 1 or _has_remark(weight):
                return None
            raise NearMiss("its right operand is computed in the graph, not a stored weight")
        require_kernel_dtype(anchor.result)

        x, token_scale = _unscaled(anchor.lhs, build)
        if rounding := producer(look_through(x, core.Reshape), core.DynamicQuantize):
            x = _in_shape(rounding.input, type_of(x).shape, build)
        result, addend, scales = _scales_and_bias(anchor)
        layer = Layer(
            dtype=kernel_dtype(result),
            weight_axes="out_in" if transposed or quantised else "in_out",
            addend=addend is not None,
            alpha=scales.alpha,
            beta=scales.beta,
            format=Quantised(quantised.attrs, kernel_dtype(anchor.result)) if quantised else DENSE,
            token_scale=token_scale is not None,
            quantizes_x=rounding is not None,
        )
        parts = quantised.operands if quantised else [weight]
        operands = [unwidened(value) for value in (x, *parts, token_scale, addend) if value]
        if layer.dtype == "fp32" != type_of(operands[0]).dtype and not quantised:
            return Match(Router, RouterAttrs((layer,)), operands, [result])
        return Match(Linear, LinearAttrs((layer,)), operands, [result])


def _has_remark(weight: SSAValue) -> bool:
    opaque = producer(weight, core.Opaque)
    return bool(opaque and opaque.remarks)


def _unscaled(lhs: SSAValue, build: CoreBuilder) -> tuple[SSAValue, SSAValue | None]:
    """The activation, and the factor of each token if it has one."""
    if not (scaled := producer(look_through(lhs, core.Reshape), core.ScaleRows)):
        return lhs, None
    shape, (x, factor) = type_of(lhs).shape, scaled.operands
    tokens = () if type_of(factor).is_scalar else (*shape[:-1], 1)
    return _in_shape(unwidened(x), shape, build), _in_shape(factor, tokens, build)


def _in_shape(value: SSAValue, shape: Shape, build: CoreBuilder) -> SSAValue:
    """Layers merge only if they read the very same value, so a reshape is made once."""
    if type_of(value).shape == shape:
        return value
    value = look_through(value, core.Reshape)
    made = (op.result for op in users(value, core.Reshape) if op.type.shape == shape)
    return next(made, None) or build.reshape(value, shape)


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
