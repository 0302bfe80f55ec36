"""Reads a choice that a tensor makes by its own values, as an activation does. A mask is none."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opgraft.hosts.fx.attention import number_of
from opgraft.hosts.fx.call import Call
from opgraft.hosts.fx.kinds import CASTS, Nodes, holds
from opgraft.hosts.fx.types import shape_of
from opgraft.ir import core
from opgraft.ir.op import Op
from opgraft.ir.types import FLOAT_DTYPES

aten = torch.ops.aten

_COMPARISONS: dict[object, Any] = {aten.gt: "gt", aten.ge: "ge", aten.lt: "lt", aten.le: "le"}
_BOTH, _EITHER = (aten.bitwise_and, aten.logical_and), (aten.bitwise_or, aten.logical_or)
_WHERES = (aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
_NEARBY = 6
_NODES = Nodes(())


def where(call: Call) -> Op[Any] | None:
    if call.node.target not in _WHERES:
        return None
    test, *sides = map(call.argument, range(3))
    if not _is_own_test(test, sides, call):
        return None
    numbers = (number_of(side, any_shape=True) for side in sides)
    values = (
        call.promoted(side if n is None else n) for side, n in zip(sides, numbers, strict=True)
    )
    return call.make(core.Reshape, _selected(call, test, *values))


def masked_product(call: Call) -> Op[Any] | None:
    """`x * (x > 0)`"""
    for factor, mask in (call.node.args, call.node.args[::-1]):
        test = mask.args[0] if isinstance(mask, Node) and _NODES.kind(mask) in CASTS else mask
        if _is_own_test(test, [factor], call):
            ones = _selected(call, test, call.promoted(1), call.promoted(0))
            return call.make(core.Mul, call.promoted(factor), ones)
    return None


def _compared(test: Any) -> list[Any]:
    """The tensors that it compares with numbers. None stands for anything else."""
    kind = _NODES.kind(test)
    if kind in (aten.bitwise_not, aten.logical_not, *_BOTH, *_EITHER):
        return [tensor for part in test.args for tensor in _compared(part)]
    is_plain = kind in _COMPARISONS and isinstance(test.args[1], int | float)
    return [test.args[0] if is_plain and holds(test.args[0], FLOAT_DTYPES) else None]


def _is_own_test(test: Any, sides: list[Any], call: Call) -> bool:
    compared = _compared(test)
    if not all(tensor and shape_of(tensor) == call.result.shape for tensor in compared):
        return False
    numbers = (side if isinstance(side, int | float) else number_of(side) for side in sides)
    if all(number is not None and number >= 0 for number in numbers):
        return True  # A factor or a clamp's end, where an attention's mask has a negative number.
    level = near = {side for side in sides if isinstance(side, Node)}
    for _ in range(_NEARBY):
        level = {source for node in level for source in node.all_input_nodes}
        near = near | level
    return near >= {*compared}


def _selected(call: Call, test: Any, chosen: SSAValue, other: SSAValue) -> SSAValue:
    kind, first = _NODES.kind(test), test.args[0]
    if kind in _BOTH:
        return _selected(call, first, _selected(call, test.args[1], chosen, other), other)
    if kind in _EITHER:
        return _selected(call, first, chosen, _selected(call, test.args[1], chosen, other))
    if kind not in _COMPARISONS:
        return _selected(call, first, other, chosen)
    operands = call.tensor(first), call.promoted(test.args[1]), chosen, other
    return call.build.computed(core.Select, *operands, attrs=core.Comparison(_COMPARISONS[kind]))
