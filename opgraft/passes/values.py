"""Queries on a value, its producer and its users, from which patterns are written."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.types import KernelDType, as_kernel_dtype, type_of, widens

OpT = TypeVar("OpT", bound=Operation)
Kinds = type[OpT] | tuple[type[OpT], ...]


def producer(value: SSAValue, kind: Kinds[OpT]) -> OpT | None:
    return value.owner if isinstance(value.owner, kind) else None


def users(value: SSAValue, kind: Kinds[OpT]) -> list[OpT]:
    return [use.operation for use in value.uses if isinstance(use.operation, kind)]


def only_user(value: SSAValue, kind: Kinds[OpT]) -> OpT | None:
    user = value.get_user_of_unique_use()
    return user if isinstance(user, kind) else None


def readers_of(ops: Sequence[Operation], up_to: Operation) -> set[Operation]:
    """`ops`, and all that is computed from them, short of `up_to`."""
    found, pending = set[Operation](), list(ops)
    while pending:
        if (op := pending.pop()) is not up_to and op not in found:
            found.add(op)
            pending += [use.operation for result in op.results for use in result.uses]
    return found


Positions = Mapping[object, int]


def positions_of(module: ModuleOp) -> Positions:
    return {op: position for position, op in enumerate(module.ops)}


def needs(values: Iterable[SSAValue], earlier: Operation, positions: Positions) -> bool:
    """Whether any is computed from `earlier`. Ops that came before that are not looked into."""
    pending, seen = list(values), set()
    while pending:
        op = pending.pop().owner
        if op is earlier:
            return True
        is_later = positions.get(op, math.inf) > positions.get(earlier, -1)
        if op not in seen and is_later and isinstance(op, Operation):
            seen.add(op)
            pending += op.operands
    return False


def any_escapes(ops: Iterable[Operation]) -> bool:
    """Whether one ends a path of readers, as the graph's output or a write does."""
    return any(not op.results or not op.results[0].uses for op in ops)


def other_operand(op: core.Binary, value: SSAValue) -> SSAValue:
    return op.rhs if op.lhs is value else op.lhs


def either_order(op: core.Binary | None) -> Iterator[tuple[SSAValue, SSAValue]]:
    if op:
        yield from ((op.lhs, op.rhs), (op.rhs, op.lhs))


def constant_of(value: SSAValue) -> float | None:
    constant = producer(value, core.Constant)
    return constant.attrs.value if constant else None


def is_widening(cast: core.Cast) -> bool:
    return widens(type_of(cast.input).dtype, cast.type.dtype)


def is_narrowing(cast: core.Cast) -> bool:
    return widens(cast.type.dtype, type_of(cast.input).dtype)


def unwidened(value: SSAValue) -> SSAValue:
    """The same numbers in the type that they were stored in."""
    cast = producer(value, core.Cast)
    return cast.input if cast and is_widening(cast) else value


def look_through(value: SSAValue, kind: Kinds[Operation]) -> SSAValue:
    """The value before any chain of such ops, along their first operands."""
    while op := producer(value, kind):
        value = op.operands[0]
    return value


def unshaped(value: SSAValue) -> SSAValue:
    """The same numbers in the same order, before any reshape or widening."""
    while op := producer(value, (core.Reshape, core.Cast)):
        if isinstance(op, core.Cast) and not is_widening(op):
            break
        value = op.operands[0]
    return value


def rounded_result(value: SSAValue) -> SSAValue:
    """The 16-bit cast of an fp32 `value`, if nothing else reads it. Otherwise `value`."""
    cast = only_user(value, core.Cast)
    return cast.result if cast and is_narrowing(cast) else value


def is_stored(value: SSAValue) -> bool:
    """Whether it is a graph input seen through views and casts, as weights are."""
    return isinstance(look_through(value, (core.Cast, *core.VIEWS)).owner, core.Input)


def dequantized(matmul: core.Matmul) -> core.Dequantize | None:
    """Its right operand, if that is a quantised weight."""
    turned = producer(matmul.rhs, (core.Transpose, core.Reshape))
    return producer(turned.operands[0], core.Dequantize) if turned else None


def softmax_input(value: SSAValue) -> SSAValue | None:
    """The `x` in `exp(x - max(x)) / sum(exp(x - max(x)))`, along its last axis."""
    quotient = producer(value, core.Div)
    power = producer(quotient.lhs, core.Exp) if quotient else None
    if not (quotient and power) or not (x := below_largest(power.input)):
        return None
    return x if _reduces_last(quotient.rhs, core.Sum, power.result) else None


def below_largest(value: SSAValue) -> SSAValue | None:
    """The `x` in `x - max(x)`, along its last axis."""
    shifted = producer(value, core.Sub)
    return shifted.lhs if shifted and _reduces_last(shifted.rhs, core.Amax, shifted.lhs) else None


def _reduces_last(value: SSAValue, kind: type[core.Reduction], source: SSAValue) -> bool:
    op = producer(value, kind)
    return bool(op and op.input is source and op.attrs.axes == (op.type.rank - 1,))


def kernel_dtype(value: SSAValue) -> KernelDType:
    return as_kernel_dtype(type_of(value).dtype)
