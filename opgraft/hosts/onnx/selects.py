"""Reads a choice that a tensor makes by its own values, as an activation does. A mask is none."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.call import Call, require
from opgraft.hosts.onnx.nodes import attribute, constant_tensor, kind_of
from opgraft.ir import core

_COMPARISONS: dict[str, Any] = {
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
}
_LOGIC = ("And", "Or", "Not")
_NEARBY, _MOST_FILLED = 6, 1 << 20


def chooses(node: ir.Node) -> bool:
    """Whether it is a `Where`, or a mask as numbers, whose test compares what it is applied to."""
    sides: list[Any] = [*node.inputs[1:]]
    if kind_of(node) == "Cast":
        products = [use for use in node.outputs[0].consumers() if kind_of(use) == "Mul"]
        sides = [v for product in products for v in product.inputs if v is not node.outputs[0]]
    elif kind_of(node) != "Where":
        return False
    if not (compared := _compared(node.inputs[0])) or None in compared:
        return False
    if sides and all((number := _filling(side)) is not None and number >= 0 for side in sides):
        return True  # A factor or a clamp's end, where an attention's mask has a negative number.
    level = near = {*sides}
    for _ in range(_NEARBY):
        level = {v for value in level if (own := value.producer()) for v in own.inputs if v}
        near = near | level
    return near >= {*compared}


def is_only_selected_by(node: ir.Node) -> bool:
    """Whether it is a test that `select` reads through, wherever it is used."""
    is_test = kind_of(node) in (*_COMPARISONS, *_LOGIC) or _is_bool_cast(node)
    if not is_test or node.outputs[0].is_graph_output():
        return False
    uses = node.outputs[0].consumers()
    return bool(uses) and all(chooses(use) or is_only_selected_by(use) for use in uses)


def select(call: Call) -> SSAValue:
    numbers = (call.build.constant(number, call.result.dtype) for number in (1, 0))
    sides = (_side(call, index) for index in (1, 2)) if call.has(1) else numbers
    return call.make(core.Reshape, _selected(call, call.input(0), *sides))


def _side(call: Call, index: int) -> SSAValue:
    number = _filling(call.input(index))
    return call.operand(index) if number is None else call.build.constant(number, call.result.dtype)


def _filling(value: ir.Value) -> float | None:
    """The finite number in each of its elements, as `zeros_like` has."""
    node, tensor = value.producer(), constant_tensor(value)
    if node is not None and kind_of(node) == "ConstantOfShape":
        tensor = attribute(node, "value", ir.tensor([0.0]))
    elif node is not None and kind_of(node) == "Expand":
        tensor = constant_tensor(node.inputs[0])
    if tensor is None or not 0 < tensor.size <= _MOST_FILLED:
        return None
    first = float((numbers := tensor.numpy()).flat[0])
    return first if math.isfinite(first) and (numbers == first).all() else None


def _test_of(value: ir.Value | None) -> Any:
    """The node that computes a mask. The older exporter casts one to its own type."""
    node = value.producer() if value is not None else None
    return _test_of(node.inputs[0]) if node is not None and _is_bool_cast(node) else node


def _is_bool_cast(node: ir.Node) -> bool:
    return kind_of(node) == "Cast" and attribute(node, "to") == ir.DataType.BOOL


def _compared(test: ir.Value | None) -> list[ir.Value | None]:
    node = _test_of(test)
    if node is not None and kind_of(node) in _LOGIC:
        return [tensor for part in node.inputs for tensor in _compared(part)]
    return [node.inputs[0] if node is not None and kind_of(node) in _COMPARISONS else None]


def _selected(call: Call, test: Any, chosen: SSAValue, other: SSAValue) -> SSAValue:
    kind, (first, *second) = kind_of(_test_of(test)), _test_of(test).inputs
    if kind == "And":
        return _selected(call, first, _selected(call, second[0], chosen, other), other)
    if kind == "Or":
        return _selected(call, first, chosen, _selected(call, second[0], chosen, other))
    if kind == "Not":
        return _selected(call, first, other, chosen)
    bound, type_ = call.number(second[0]), call.float_type(first)
    require(bound is not None and math.isfinite(bound) and type_.shape == call.result.shape)
    operands = call.value(first), call.build.constant(bound or 0, type_.dtype), chosen, other
    return call.build.computed(core.Select, *operands, attrs=core.Comparison(_COMPARISONS[kind]))
