"""Canonical spellings of arithmetic. Constants are compared exactly."""

from __future__ import annotations

import numpy as np
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.types import Dim, static_size, type_of
from opgraft.passes.values import constant_of, either_order, producer, unshaped, unwidened

_POWERS: dict[float | None, type[core.Elementwise]] = {
    2.0: core.Square,
    0.5: core.Sqrt,
    -0.5: core.Rsqrt,
}


def cast_of_widened(op: core.Cast, build: CoreBuilder) -> SSAValue | None:
    """cast(widen(x)) = cast(x)"""
    stored = unwidened(op.input)
    return None if stored is op.input else build.cast(stored, op.type.dtype)


def times_itself(op: core.Mul, build: CoreBuilder) -> SSAValue | None:
    """x * x = square(x)"""
    return build.unary(core.Square, op.lhs) if op.lhs is op.rhs else None


def times_one(op: core.Mul, build: CoreBuilder) -> SSAValue | None:
    """x * 1 = x"""
    return next((x for x, factor in either_order(op) if constant_of(factor) == 1), None)


def known_power(op: core.Pow, build: CoreBuilder) -> SSAValue | None:
    """x ** 2 = square(x), x ** 0.5 = sqrt(x), x ** -0.5 = rsqrt(x), x ** -1 = 1 / x"""
    exponent = constant_of(op.rhs)
    if exponent == -1:
        return build.binary(core.Div, build.constant(1, op.type.dtype), op.lhs)
    return build.unary(_POWERS[exponent], op.lhs) if exponent in _POWERS else None


def over_root(op: core.Div, build: CoreBuilder) -> SSAValue | None:
    """x / sqrt(y) = x * rsqrt(y)"""
    root = producer(unshaped(op.rhs), core.Sqrt)
    if not root:
        return None
    inverse = build.cast(build.unary(core.Rsqrt, root.input), op.type.dtype)
    inverse = build.reshape(inverse, type_of(op.rhs).shape)
    return build.add_op(core.Mul.of([op.lhs, inverse], [op.type]))


def divided_sum(op: core.Div, build: CoreBuilder) -> SSAValue | None:
    """sum(x) / count = mean(x)"""
    total, size = _summed(op.lhs), producer(op.rhs, core.Size)
    divisor = size.attrs.dim if size else constant_of(op.rhs)
    if total and divisor is not None and divisor == _count(total):
        return _as_mean(total, op, build)
    return None


def scaled_sum(op: core.Mul, build: CoreBuilder) -> SSAValue | None:
    """sum(x) * (1 / count) = mean(x)"""
    for value, factor in either_order(op):
        total = _summed(value)
        if not total or not isinstance(count := _count(total), int) or not count:
            continue
        # A file holds its constants in fp32 at best.
        if constant_of(factor) in (1 / count, float(np.float32(1 / count))):
            return _as_mean(total, op, build)
    return None


def _summed(value: SSAValue) -> core.Sum | None:
    return producer(unshaped(value), core.Sum)


def _count(total: core.Sum) -> Dim | None:
    dims = [type_of(total.input).shape[axis] for axis in total.attrs.axes]
    return dims[0] if len(dims) == 1 else static_size(dims)


def _as_mean(total: core.Sum, op: core.Binary, build: CoreBuilder) -> SSAValue:
    mean = build.reduce(core.Mean, total.input, total.attrs.axes)
    return build.reshape(build.cast(mean, op.type.dtype), op.type.shape)
