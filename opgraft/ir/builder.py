"""Writes `core` ops like formulas, working out their types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.op import Op
from opgraft.ir.quantisation import Scheme
from opgraft.ir.sizes import sum_of
from opgraft.ir.types import Dim, TensorType, broadcast_shape, matmul_shape, type_of


@dataclass(frozen=True)
class CoreBuilder:
    insert: Callable[[Operation], object]
    """Puts a new op into its block."""

    def add_op(self, op: Op[Any]) -> SSAValue:
        self.insert(op)
        return op.result

    def constant(self, value: float, dtype: str) -> SSAValue:
        scalar = TensorType.of((), dtype)
        return self.add_op(core.Constant.of((), [scalar], core.Number(float(value))))

    def cast(self, value: SSAValue, dtype: str | None) -> SSAValue:
        """`value` as a `dtype`. None, like its own type, leaves it as it is."""
        source = type_of(value)
        if dtype is None or dtype == source.dtype:
            return value
        return self.add_op(core.Cast.of([value], [TensorType.of(source.shape, dtype)]))

    def reshape(self, value: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        result = TensorType.of(shape, type_of(value).dtype)
        return value if result == value.type else self.add_op(core.Reshape.of([value], [result]))

    def broadcast(self, value: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        return self.add_op(core.Broadcast.of([value], [TensorType.of(shape, type_of(value).dtype)]))

    def transpose(self, value: SSAValue, axes: Sequence[int]) -> SSAValue:
        source = type_of(value)
        result = TensorType.of([source.shape[axis] for axis in axes], source.dtype)
        return self.add_op(core.Transpose.of([value], [result], core.Axes(tuple(axes))))

    def slice(self, value: SSAValue, axis: int, part: range) -> SSAValue:
        source = type_of(value)
        shape, axis = list(source.shape), axis % source.rank
        shape[axis] = len(part)
        result = TensorType.of(shape, source.dtype)
        attrs = core.Range(axis, part.start, part.stop, part.step)
        return value if result == source else self.add_op(core.Slice.of([value], [result], attrs))

    def concat(self, parts: Sequence[SSAValue], axis: int = -1) -> SSAValue:
        first = type_of(parts[0])
        shape, axis = list(first.shape), axis % first.rank
        shape[axis] = sum_of(type_of(part).shape[axis] for part in parts)
        result = TensorType.of(shape, first.dtype)
        return self.add_op(core.Concat.of(parts, [result], core.Axis(axis)))

    def unary(self, kind: type[core.Unary[Any]], value: SSAValue) -> SSAValue:
        return self.add_op(kind.of([value], [value.type]))

    def binary(self, kind: type[core.Binary], lhs: SSAValue, rhs: SSAValue | float) -> SSAValue:
        left = type_of(lhs)
        if not isinstance(rhs, SSAValue):
            rhs = self.constant(rhs, left.dtype)
        shape = broadcast_shape(left.shape, type_of(rhs).shape)
        return self.add_op(kind.of([lhs, rhs], [TensorType.of(shape, left.dtype)]))

    def add(self, lhs: SSAValue, rhs: SSAValue | float) -> SSAValue:
        return self.binary(core.Add, lhs, rhs)

    def mul(self, lhs: SSAValue, rhs: SSAValue | float) -> SSAValue:
        return self.binary(core.Mul, lhs, rhs)

    def reduce(self, kind: type[core.Reduction], value: SSAValue, axes: Sequence[int]) -> SSAValue:
        source = type_of(value)
        reduced = tuple(sorted(axis % source.rank for axis in axes))
        shape = [1 if axis in reduced else dim for axis, dim in enumerate(source.shape)]
        result = TensorType.of(shape, source.dtype)
        return self.add_op(kind.of([value], [result], core.Axes(reduced)))

    def computed(
        self, kind: type[core.Computation[Any]], *operands: SSAValue, attrs: Any = None
    ) -> SSAValue:
        """For an op whose type follows from its operands and attributes alone."""
        untyped = kind.of(operands, (), attrs)
        result = TensorType.of(*untyped.expected_type())
        untyped.erase()
        return self.add_op(kind.of(operands, [result], attrs))

    def dequantize(self, scheme: Scheme, parts: Sequence[SSAValue], dtype: str) -> SSAValue:
        return self.add_op(core.Dequantize.of(parts, [TensorType.of(scheme.matrix, dtype)], scheme))

    def matmul(
        self,
        lhs: SSAValue,
        rhs: SSAValue,
        addend: SSAValue | None = None,
        scales: core.Scales | None = None,
    ) -> SSAValue:
        left, right = type_of(lhs), type_of(rhs)
        result = TensorType.of(matmul_shape(left.shape, right.shape), left.dtype)
        operands = [lhs, rhs] if addend is None else [lhs, rhs, addend]
        return self.add_op(core.Matmul.of(operands, [result], scales))
