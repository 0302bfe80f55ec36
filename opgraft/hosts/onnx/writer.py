"""Writes ONNX nodes, and `core` ops as such nodes, in any opset from 11 on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from xdsl.ir import Operation, SSAValue

from opgraft.hosts.onnx.nodes import ONNX_DTYPES, Names
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.types import Shape, type_of

_SAME_NAME = (
    *(core.Neg, core.Sqrt, core.Exp, core.Tanh, core.Erf, core.Sigmoid),
    *(core.Add, core.Sub, core.Mul, core.Div, core.Pow, core.Max, core.Min),
)
WRITABLE = (
    *_SAME_NAME,
    *(core.Constant, core.Cast, core.Reshape, core.Transpose, core.Slice, core.Concat),
    *(core.Square, core.Rsqrt, core.Mean, core.Matmul, core.Conv, FusedOp),
)


@dataclass(frozen=True)
class Writer:
    opset: int
    names: Names
    insert: Callable[[ir.Node], object]

    def nodes(
        self, op_type: str, inputs: Sequence[ir.Value], outputs: int, domain: str, **attributes: Any
    ) -> ir.Node:
        name = self.names.fresh(f"opgraft_{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self.names.fresh(f"{name}_out")
        self.insert(node)
        return node

    def node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.nodes(op_type, inputs, 1, "", **attributes).outputs[0]

    def integers(self, numbers: int | Sequence[int]) -> ir.Value:
        return self.node("Constant", value=ir.Tensor(np.array(numbers, np.int64)))

    def number(self, number: float, dtype: str) -> ir.Value:
        return self.node("Constant", value=ir.Tensor(np.array(number, ONNX_DTYPES[dtype].numpy())))

    def cast(self, value: ir.Value, dtype: str) -> ir.Value:
        return self.node("Cast", value, to=int(ONNX_DTYPES[dtype]))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        return self.node("Slice", value, *(self.integers([n]) for n in (start, stop, axis, step)))

    def vector(self, sizes: Sequence[int | tuple[ir.Value, int]]) -> ir.Value:
        """Each size is a number, or that of one axis of a value."""
        if all(isinstance(size, int) for size in sizes):
            return self.integers([size for size in sizes if isinstance(size, int)])
        parts = [
            self.integers([size])
            if isinstance(size, int)
            else self.node("Gather", self.node("Shape", size[0]), self.integers([size[1]]))
            for size in sizes
        ]
        return self.node("Concat", *parts, axis=0)

    def reshape(self, value: ir.Value, source: Shape, shape: Shape) -> ir.Value:
        """Sizes come from the value itself: 0 copies an axis, and -1 takes what is left."""
        if source == shape:
            return value
        sizes: list[int | tuple[ir.Value, int]] = []
        for axis, dim in enumerate(shape):
            if isinstance(dim, int):
                sizes.append(dim)
            elif _stays(source, shape, axis):
                sizes.append(0)
            else:
                sizes.append((value, source.index(dim)) if source.count(dim) == 1 else -1)
        return self.node("Reshape", value, self.vector(sizes))

    def write(self, value: SSAValue, written: dict[SSAValue, ir.Value], given: Lookup) -> ir.Value:
        """The nodes that compute `value` from those that are `written`, or that `given` finds."""

        def operand(inner: SSAValue) -> ir.Value:
            return self.write(inner, written, given)

        if value not in written:
            found, op = given(value), value.owner
            if found is None and isinstance(op, FusedOp):
                ops: list[Operation] = []
                results = op.expand(CoreBuilder(ops.append))
                written.update(zip(op.results, [*map(operand, results)], strict=True))
            else:
                written[value] = self._computed(op, operand) if found is None else found
        return written[value]

    def _computed(self, op: Any, operand: Callable[[SSAValue], ir.Value]) -> ir.Value:
        if (familiar := self._as_onnxruntime_fuses(op, operand)) is not None:
            return familiar
        inputs = [*map(operand, op.operands)]
        match op:
            case core.Constant():
                return self.number(op.attrs.value, op.type.dtype)
            case core.Cast():
                return self.cast(inputs[0], op.type.dtype)
            case core.Reshape():
                return self.reshape(inputs[0], type_of(op.input).shape, op.type.shape)
            case core.Transpose():
                return self.node("Transpose", *inputs, perm=op.attrs.axes)
            case core.Slice():
                part = op.attrs
                return self.slice(inputs[0], part.axis, part.start, part.stop, part.step)
            case core.Concat():
                return self.node("Concat", *inputs, axis=op.attrs.axis) if inputs[1:] else inputs[0]
            case core.Square():
                return self.node("Pow", *inputs, self.number(2, op.type.dtype))
            case core.Rsqrt():
                return self.node("Reciprocal", self.node("Sqrt", *inputs))
            case core.Mean():
                axes = [axis - op.type.rank for axis in op.attrs.axes]
                if self.opset < 18:
                    return self.node("ReduceMean", *inputs, axes=axes)
                return self.node("ReduceMean", *inputs, self.integers(axes))
            case core.Conv():
                return self.node("Conv", *inputs, strides=op.attrs.strides)
            case core.Matmul():
                result = self._scaled(self.node("MatMul", *inputs[:2]), op.attrs.alpha, op)
                addends = [self._scaled(addend, op.attrs.beta, op) for addend in inputs[2:]]
                return self.node("Add", result, *addends) if addends else result
        assert isinstance(op, _SAME_NAME)
        return self.node(type(op).__name__, *inputs)

    def _as_onnxruntime_fuses(
        self, op: Operation, operand: Callable[[SSAValue], ir.Value]
    ) -> ir.Value | None:
        """Its optimiser knows one spelling of a norm, of a GELU and of a ReLU."""
        if not isinstance(op, core.Mul | core.Max):
            return None
        other = op.rhs.owner
        number = other.attrs.value if isinstance(other, core.Constant) else None
        if isinstance(op, core.Max):
            return self.node("Relu", operand(op.lhs)) if number == 0 else None
        if isinstance(other, core.Rsqrt):
            return self.node("Div", operand(op.lhs), self.node("Sqrt", operand(other.input)))
        if number == math.sqrt(0.5):
            return self.node("Div", operand(op.lhs), self.number(math.sqrt(2), op.type.dtype))
        return None

    def _scaled(self, value: ir.Value, scale: float, op: core.Matmul) -> ir.Value:
        return value if scale == 1 else self.node("Mul", value, self.number(scale, op.type.dtype))


Lookup = Callable[[SSAValue], ir.Value | None]


def _stays(source: Shape, shape: Shape, axis: int) -> bool:
    """Two axes of one name can differ in size, so each must be the same one among them."""
    dim = shape[axis]
    return source[axis : axis + 1] == (dim,) and source[:axis].count(dim) == shape[:axis].count(dim)


def can_reshape(source: Shape, shape: Shape) -> bool:
    inferred = [
        dim
        for axis, dim in enumerate(shape)
        if isinstance(dim, str) and not _stays(source, shape, axis) and source.count(dim) != 1
    ]
    return source == shape or (len(inferred) <= 1 and 0 not in shape)
