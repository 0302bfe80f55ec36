"""Collects the elementwise steps that follow a sum, as far as nothing else reads in between."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.epilogue import Arithmetic, Step
from opgraft.ir.op import host_ids
from opgraft.ir.types import Shape, TensorType, type_of
from opgraft.passes.activations import activation_of
from opgraft.passes.values import (
    constant_of,
    either_order,
    is_narrowing,
    is_stored,
    is_widening,
    kernel_dtype,
    only_user,
    other_operand,
    producer,
    unshaped,
    unwidened,
    users,
)

_KINDS: dict[type, Arithmetic] = {core.Add: "add", core.Sub: "sub", core.Mul: "mul"}
_MOST_STEPS = 8


class Epilogue(NamedTuple):
    steps: tuple[Step, ...]
    operands: list[SSAValue]
    result: SSAValue


def epilogue_of(
    value: SSAValue, axis: int, build: CoreBuilder, most: int = _MOST_STEPS, of_a_norm: bool = False
) -> Epilogue:
    """`value` has its channels along `axis`. A norm takes no activation, but it takes a scalar.

    Each value on the way has one reader, so no operand can depend on the sum.
    """
    steps: list[Step] = []
    operands, result = [], value
    while True:
        cast, has_room = only_user(value, core.Cast), len(steps) < most
        activation = activation_of(value) if has_room and not of_a_norm else None
        if activation and not _is_inside_a_node(activation.result, value):
            steps += activation.steps
            result = value = activation.result
        elif cast and is_widening(cast):
            value = cast.result
        elif cast and is_narrowing(cast) and steps and steps[-1].dtype == "fp32":
            steps[-1] = replace(steps[-1], dtype=kernel_dtype(cast.result))
            result = value = cast.result
        elif has_room and (found := _arithmetic(value, axis, build, of_a_norm)):
            step, operand, value = found
            steps.append(step)
            operands.append(operand)
            result = value
        else:
            return Epilogue(tuple(steps), operands, result)


def _is_inside_a_node(result: SSAValue, source: SSAValue) -> bool:
    """As a ReLU is inside a clip to 5. The host would have no place for a graft that ends there."""
    return bool(host_ids(source) and not host_ids(result) and users(result, core.Binary))


def _arithmetic(
    value: SSAValue, axis: int, build: CoreBuilder, of_a_norm: bool
) -> tuple[Step, SSAValue, SSAValue] | None:
    """The step that alone reads `value`, with its operand and its result."""
    op = only_user(value, (core.Add, core.Sub, core.Mul))
    if not op or op.type != value.type or (isinstance(op, core.Sub) and op.rhs is value):
        return None
    if op.remarks:
        return None  # It stands for a site that was left, which the report must still show.
    other, step = other_operand(op, value), Step(_KINDS[type(op)], kernel_dtype(op.result))
    if _is_per_channel(type_of(other), op.type.shape, axis):
        vector = unshaped(other)
        if isinstance(op, core.Mul) and not of_a_norm and (terms := _variance_and_epsilon(vector)):
            vector, step = terms[0], Step("over_root", step.dtype, terms[1])
        return step, build.reshape(vector, [op.type.shape[axis]]), op.result
    if isinstance(op, core.Add) and type_of(other).shape == op.type.shape:
        return step, unwidened(other), op.result
    if of_a_norm and type_of(other).is_scalar and is_stored(other):
        return step, build.reshape(unshaped(other), [1]), op.result
    return None


def _is_per_channel(operand: TensorType, result: Shape, axis: int) -> bool:
    from_channels = result[axis:]
    expected = (from_channels[0], *(1,) * (len(from_channels) - 1))
    padded = (1,) * (len(result) - operand.rank) + operand.shape
    return operand.rank > 0 and padded == (1,) * (len(result) - len(expected)) + expected


def _variance_and_epsilon(value: SSAValue) -> tuple[SSAValue, float] | None:
    """The two terms of `rsqrt(variance + epsilon)`, as a batch norm has them."""
    root = producer(value, core.Rsqrt)
    total = producer(unshaped(root.input), core.Add) if root else None
    for variance, constant in either_order(total):
        if (epsilon := constant_of(constant)) is not None:
            return unshaped(variance), epsilon
    return None
