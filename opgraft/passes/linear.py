"""Matches `alpha * (x @ weight) + beta * addend`, where the weight is a stored matrix.

With a dense weight, a 16-bit `x` and an fp32 result it is a router. A weight may also stand on
the left, if the result is a vector or is transposed back.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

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
    either_order,
    is_stored,
    kernel_dtype,
    look_through,
    only_user,
    other_operand,
    producer,
    rounded_result,
    unshaped,
    unwidened,
    users,
)

_MOST_TOKENS = 64
"""If both operands are inputs, a left one with no more rows is taken for the activation."""


@dataclass(frozen=True)
class MatchLinear(MatchPass):
    name = "match-linear"
    pattern = "linear"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if turned := _weight_on_the_left(anchor, build):
            return _layer(*turned, build)
        # A batch of matrices is attention or a stack of experts, not a linear layer.
        if not isinstance(anchor, core.Matmul) or type_of(anchor.rhs).rank != 2:
            return None
        if not dequantized(anchor) and not is_stored(anchor.rhs):
            # An outer product, such as RoPE's positions times frequencies, is no layer. Of a
            # quantised weight that it could not read, the importer has said why.
            if type_of(anchor.rhs).shape[0] == 1 or _has_remark(_stored_matrix(anchor.rhs)[0]):
                return None
            reason = "its right operand is computed in the graph, not a stored weight"
            if _left_looks_like_a_weight(anchor):
                reason += ". If the left one is the weight, write `x @ weight.T`"
            raise NearMiss(reason)
        return _layer(anchor, anchor.result, build)


def _layer(matmul: core.Matmul, product: SSAValue, build: CoreBuilder) -> Match:
    """`product` is the graph's value for the matmul's elements."""
    require_kernel_dtype(matmul.result)
    (weight, transposed), quantised = _stored_matrix(matmul.rhs), dequantized(matmul)
    x, token_scale = _unscaled(matmul.lhs, build)
    if rounding := producer(look_through(x, core.Reshape), core.DynamicQuantize):
        x = _in_shape(rounding.input, type_of(x).shape, build)
    result, addend, scales = _scales_and_bias(matmul, product)
    layer = Layer(
        dtype=kernel_dtype(result),
        weight_axes="out_in" if transposed or quantised else "in_out",
        addend=addend is not None,
        alpha=scales.alpha,
        beta=scales.beta,
        format=Quantised(quantised.attrs, kernel_dtype(matmul.result)) if quantised else DENSE,
        token_scale=token_scale is not None,
        quantizes_x=rounding is not None,
    )
    parts = quantised.operands if quantised else [weight]
    operands = [unwidened(value) for value in (x, *parts, token_scale, addend) if value]
    if layer.dtype == "fp32" != type_of(operands[0]).dtype and not quantised:
        return Match(Router, RouterAttrs((layer,)), operands, [result])
    return Match(Linear, LinearAttrs((layer,)), operands, [result])


def _weight_on_the_left(anchor: Op[Any], build: CoreBuilder) -> tuple[core.Matmul, SSAValue] | None:
    """The same product as `x @ weight.T`, and the graph's value for it."""
    if isinstance(anchor, core.Sum):  # So torch spells a matrix times a vector.
        reshape = only_user(anchor.result, core.Reshape)
        for weight, x in either_order(producer(anchor.input, core.Mul)):
            shape = type_of(weight).shape
            fits = len(shape) == 2 and type_of(x).shape == shape[1:] and anchor.attrs.axes == (1,)
            if reshape and fits and is_stored(weight) and reshape.type.shape == shape[:1]:
                return _turned(weight, x, None, core.Scales(), build), reshape.result
    if not isinstance(anchor, core.Matmul) or not _left_looks_like_a_weight(anchor):
        return None
    product: SSAValue = anchor.result
    bias, scales = anchor.addend, anchor.attrs
    rows, tokens = anchor.type.shape
    add = None if bias else only_user(product, core.Add)
    if (
        add
        and type_of(other := other_operand(add, product)).shape == (rows, 1)
        and is_stored(other)
    ):
        product, bias, scales = add.result, other, core.Scales(scales.alpha)
    back = only_user(product, core.Transpose)
    if (bias and type_of(bias).shape != (rows, 1)) or not (back or tokens == 1):
        return None
    x, bias = _transposed(anchor.rhs, build), bias and build.reshape(unshaped(bias), [rows])
    return _turned(anchor.lhs, x, bias, scales, build), back.result if back else product


def _left_looks_like_a_weight(matmul: core.Matmul) -> bool:
    """Whether its left operand is stored, and is more like a weight than its right."""
    if matmul.type.rank != 2 or not is_stored(matmul.lhs) or dequantized(matmul):
        return False
    left, right = (_is_constant(operand) for operand in matmul.operands[:2])
    rows, columns = matmul.type.shape
    if left or right or type_of(matmul.rhs).shape[0] == 1:
        return left and not right
    least = _MOST_TOKENS if is_stored(matmul.rhs) else 0
    return isinstance(rows, int) and isinstance(columns, int) and rows > max(columns, least)


def _is_constant(value: SSAValue) -> bool:
    given = producer(look_through(value, (core.Cast, *core.VIEWS)), core.Input)
    return bool(given and given.attrs.constant)


def _transposed(matrix: SSAValue, build: CoreBuilder) -> SSAValue:
    stored, is_transposed = _stored_matrix(matrix)
    if is_transposed:
        return stored
    rows, columns = type_of(stored).shape
    return _in_shape(stored, (1, rows), build) if columns == 1 else build.transpose(stored, (1, 0))


def _turned(
    weight: SSAValue, x: SSAValue, bias: SSAValue | None, scales: core.Scales, build: CoreBuilder
) -> core.Matmul:
    """It only holds the operands. As nothing reads it, it is dropped again."""
    x = build.cast(x, type_of(weight).dtype)
    return cast(core.Matmul, build.matmul(x, build.transpose(weight, (1, 0)), bias, scales).owner)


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


def _scales_and_bias(
    matmul: core.Matmul, result: SSAValue
) -> tuple[SSAValue, SSAValue | None, core.Scales]:
    """Takes in the constant scales, the bias and the rounding that follow the matmul."""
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
