"""Writes `core` ops as ONNX nodes, for function bodies and for the operands of a graft."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
from xdsl.ir import Operation, SSAValue

from opgraft.hosts.onnx import attention
from opgraft.hosts.onnx.quantised import Products
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.cached_attention import CachedAttention
from opgraft.ir.types import type_of

_SAME_NAME = (
    *(core.Neg, core.Sqrt, core.Exp, core.Tanh, core.Erf, core.Sigmoid),
    *(core.Add, core.Sub, core.Mul, core.Div, core.Pow, core.Max, core.Min),
)
WRITABLE = (
    *_SAME_NAME,
    *(core.Constant, core.Cast, core.Reshape, core.Transpose, core.Slice, core.Concat),
    *(core.Square, core.Rsqrt, core.Mean, core.Matmul, core.Conv, FusedOp),
)


class Emitter:
    def __init__(self, writer: Writer, given: Callable[[SSAValue], ir.Value | None]) -> None:
        """`given` finds the values that need not be computed."""
        self._writer, self._given = writer, given
        self._products = Products(writer, self.value)
        self.written: dict[SSAValue, ir.Value] = {}

    def value(self, value: SSAValue) -> ir.Value:
        """Writes the nodes that compute it, unless they are written already."""
        if value not in self.written:
            found, op = self._given(value), value.owner
            if found is None and isinstance(op, CachedAttention):
                named = {name: self.value(own) for name, own in op.named_operands.items()}
                nodes = attention.write(op, named, self._writer, self._apart)
                self.written.update(zip(op.results, nodes, strict=True))
            elif found is None and isinstance(op, FusedOp):
                results = op.expand(CoreBuilder(lambda _: None))
                self.written.update(zip(op.results, [*map(self.value, results)], strict=True))
            else:
                self.written[value] = self._computed(op) if found is None else found
        return self.written[value]

    def _apart(self, given: Mapping[SSAValue, ir.Value], value: SSAValue) -> ir.Value:
        self.written.update(given)
        return self.value(value)

    def _computed(self, op: Any) -> ir.Value:
        if (fusable := self._as_onnxruntime_fuses(op)) is not None:
            return fusable
        if isinstance(op, core.Matmul):
            return self._product(op)
        writer, inputs = self._writer, [*map(self.value, op.operands)]
        match op:
            case core.Constant():
                return writer.number(op.attrs.value, op.type.dtype)
            case core.Cast():
                return writer.cast(inputs[0], op.type.dtype)
            case core.Reshape():
                return writer.reshape(inputs[0], type_of(op.input).shape, op.type.shape)
            case core.Transpose():
                return writer.node("Transpose", *inputs, perm=op.attrs.axes)
            case core.Slice():
                part = op.attrs
                return writer.slice(inputs[0], part.axis, part.start, part.stop, part.step)
            case core.Concat() if len(inputs) == 1:
                return inputs[0]
            case core.Concat():
                return writer.node("Concat", *inputs, axis=op.attrs.axis)
            case core.NanToZero():
                zero = writer.number(0, op.type.dtype)
                return writer.node("Where", writer.node("IsNaN", *inputs), zero, *inputs)
            case core.Square():
                return writer.node("Pow", *inputs, writer.number(2, op.type.dtype))
            case core.Rsqrt():
                return writer.node("Reciprocal", writer.node("Sqrt", *inputs))
            case core.Mean():
                axes = [axis - op.type.rank for axis in op.attrs.axes]
                if writer.opset < 18:
                    return writer.node("ReduceMean", *inputs, axes=axes)
                return writer.node("ReduceMean", *inputs, writer.integers(axes))
            case core.Conv():
                return writer.node("Conv", *inputs, strides=op.attrs.strides)
        assert isinstance(op, _SAME_NAME)
        return writer.node(type(op).__name__, *inputs)

    def _product(self, op: core.Matmul) -> ir.Value:
        turned = op.rhs.owner
        if isinstance(turned, core.Transpose) and isinstance(turned.input.owner, core.Dequantize):
            sums = self._products.write(op.lhs, turned.input.owner)
            addends = [*map(self.value, op.operands[2:])]
        else:
            lhs, rhs, *addends = map(self.value, op.operands)
            sums = self._writer.node("MatMul", lhs, rhs)
        result = self._scaled(sums, op.attrs.alpha, op)
        addends = [self._scaled(addend, op.attrs.beta, op) for addend in addends]
        return self._writer.node("Add", result, *addends) if addends else result

    def _as_onnxruntime_fuses(self, op: Operation) -> ir.Value | None:
        """onnxruntime's optimiser knows one spelling of a norm, of a GELU and of a ReLU."""
        if not isinstance(op, core.Mul | core.Max | core.Sub):
            return None
        writer, other = self._writer, op.rhs.owner
        if isinstance(op, core.Sub):
            # It would fuse a LayerNorm with the cast before it, into a node that it then refuses.
            if not (isinstance(other, core.Mean) and isinstance(op.lhs.owner, core.Cast)):
                return None
            return writer.node("Add", self.value(op.lhs), writer.node("Neg", self.value(op.rhs)))
        number = other.attrs.value if isinstance(other, core.Constant) else None
        if isinstance(op, core.Max):
            return writer.node("Relu", self.value(op.lhs)) if number == 0 else None
        if isinstance(other, core.Rsqrt):
            dividend, square = self.value(op.lhs), self.value(other.input)
            return writer.node("Div", dividend, writer.node("Sqrt", square))
        if number == math.sqrt(0.5):
            dividend = self.value(op.lhs)
            return writer.node("Div", dividend, writer.number(math.sqrt(2), op.type.dtype))
        return None

    def _scaled(self, value: ir.Value, scale: float, op: core.Matmul) -> ir.Value:
        if scale == 1:
            return value
        return self._writer.node("Mul", value, self._writer.number(scale, op.type.dtype))
