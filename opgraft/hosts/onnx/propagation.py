"""Data propagation: the elements of short integer tensors, as far as sizes and constants give them.

onnx-shape-inference has its own, which neither wraps integers nor follows every slice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from opgraft.hosts.onnx.dims import Size, is_size, simplified
from opgraft.hosts.onnx.nodes import attribute, kind_of

Elements = NDArray[Any]
"""Each is an integer, a formula of sizes, or None if it is not known."""
_Element = Size | None

LONGEST = 1024
_TO_THE_END = (2**31 - 1, 2**63 - 1)
"""onnxruntime reads these ends of a slice as "all the way", in either direction."""
_KEEP_ORDER = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


class Propagation:
    def __init__(self) -> None:
        self._known: dict[ir.Value, Elements] = {}

    def of(self, value: ir.Value) -> Elements | None:
        """None unless it is a short integer tensor with a static shape."""
        if value not in self._known:
            dtype, shape = value.dtype, value.shape
            if dtype is None or shape is None or not shape.is_static():
                return None
            if not _is_discrete(dtype) or np.prod(shape.numpy(), dtype=object) > LONGEST:
                return None
            self._known[value] = np.full(shape.numpy(), None, object)
            if value.const_value is not None:
                self._known[value][...] = value.const_value.numpy()
        return self._known[value]

    def integers(self, value: ir.Value) -> list[int] | None:
        elements = self.of(value)
        if elements is None or not all(isinstance(n, int) for n in elements.flat):
            return None
        return [*map(int, elements.flat)]

    def through(self, node: ir.Node) -> None:
        """Its results have their shapes already."""
        blanks = [*map(self.of, node.outputs)]
        if any(blank is None for blank in blanks):
            return
        try:
            results = self._computed(node, blanks)
        except (ValueError, IndexError, TypeError, ZeroDivisionError):
            return  # An operand is not known, or the node fails when it runs.
        for value, blank, result in zip(node.outputs, blanks, results, strict=False):
            if blank is not None and np.shape(result) == blank.shape and value.dtype:
                blank[...] = np.frompyfunc(_held_in, 2, 1)(result, np.array(value.dtype, object))

    def _computed(self, node: ir.Node, blanks: list[Any]) -> list[Any]:
        kind, axis = kind_of(node), attribute(node, "axis", 0)
        if kind in ("Shape", "Size"):
            if node.inputs[0] is None or (shape := node.inputs[0].shape) is None:
                return []
            sizes: Elements = np.array([*shape], "object")
            part = slice(attribute(node, "start"), attribute(node, "end"))
            return [sizes[part] if kind == "Shape" else sizes.prod()]
        given = [None if value is None else self.of(value) for value in node.inputs]
        if any(v is not None and e is None for v, e in zip(node.inputs, given, strict=True)):
            return []
        operands: list[Any] = given
        match kind:
            case _ if kind in _KEEP_ORDER:
                return [operands[0].reshape(blanks[0].shape)]
            case _ if kind in _ELEMENTWISE:
                return [np.frompyfunc(_ELEMENTWISE[kind], len(operands), 1)(*operands)]
            case "ConstantOfShape":
                return [np.full(blanks[0].shape, attribute(node, "value").numpy().item(), object)]
            case "Range":
                steps = range(*(operator.index(bound.item()) for bound in operands))
                return [np.array(steps[:LONGEST], object)]
            case "Expand":
                return [np.broadcast_to(operands[0], blanks[0].shape)]
            case "Transpose":
                return [operands[0].transpose(attribute(node, "perm"))]
            case "Gather":
                return [operands[0].take(operands[1].astype(np.int64), axis)]
            case "Concat":
                return [np.concatenate(operands, axis)]
            case "Split":
                ends = np.cumsum([blank.shape[axis] for blank in blanks])
                return [*np.split(operands[0], ends[:-1], axis)]
            case "Slice":
                return [_sliced(*operands)]
        return []


def indices_of_slice(size: int, start: int, end: int, step: int) -> range:
    """As onnxruntime clamps its bounds, which is not as Python does."""
    start, stop = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(max(start, 0), size if end in _TO_THE_END else min(stop, size), step)
    return range(min(max(start, 0), size - 1), -1 if end in _TO_THE_END else max(stop, -1), step)


def _sliced(data: Elements, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = operator.index(index if axes is None else axes[index])
        bounds = map(operator.index, (start, end, 1 if steps is None else steps[index]))
        data = data.take(np.array(indices_of_slice(data.shape[axis], *bounds), np.int64), axis)
    return data


def _is_discrete(dtype: ir.DataType) -> bool:
    return dtype == ir.DataType.BOOL or (dtype.is_integer() and dtype.bitwidth >= 8)


def _held_in(element: _Element, dtype: ir.DataType | int) -> _Element:
    """What would wrap around is not followed."""
    dtype = ir.DataType(dtype)
    element = None if element is None else simplified(element)
    if isinstance(element, int):
        if dtype == ir.DataType.BOOL:
            return int(bool(element))
        return element if dtype.min <= element <= dtype.max else None
    return element if dtype in (ir.DataType.INT64, ir.DataType.INT32) else None


def _if_known(function: Callable[..., _Element], static: bool = False) -> Callable[..., _Element]:
    kinds = int if static else int | ir.SymbolicDim
    return lambda *given: function(*given) if all(isinstance(n, kinds) for n in given) else None


def _equal(first: Size, second: Size) -> _Element:
    """torch asks whether a size is -1."""
    if first == second or (isinstance(first, int) and isinstance(second, int)):
        return first == second
    pairs = ((first, second), (second, first))
    return False if any(is_size(a) and isinstance(b, int) and b < 0 for a, b in pairs) else None


def _where(condition: _Element, first: _Element, second: _Element) -> _Element:
    if isinstance(condition, int):
        return first if condition else second
    return first if first is not None and first == second else None


def _quotient(dividend: int, divisor: int) -> int:
    magnitude = abs(dividend) // abs(divisor)
    return magnitude if (dividend < 0) == (divisor < 0) else -magnitude


_ELEMENTWISE: dict[str, Callable[..., _Element]] = {
    "Add": _if_known(operator.add),
    "Sub": _if_known(operator.sub),
    "Mul": _if_known(operator.mul),
    "Neg": _if_known(operator.neg),
    "Equal": _if_known(_equal),
    "Where": _where,
    "Div": _if_known(_quotient, static=True),
    "Mod": _if_known(lambda a, b: a % b if min(a, b) >= 0 else None, static=True),
    "Not": _if_known(operator.not_, static=True),
    "Greater": _if_known(operator.gt, static=True),
    "Less": _if_known(operator.lt, static=True),
    "Abs": _if_known(abs, static=True),
    "Max": _if_known(lambda *numbers: max(numbers), static=True),
    "Min": _if_known(lambda *numbers: min(numbers), static=True),
}
