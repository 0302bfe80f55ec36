"""Follows a tensor's last axes back through the graph, and gives a formula for each channel.

A formula is a sum of at most two signed products, each of at most two channels of other tensors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.types import Shape, static_size, type_of
from opgraft.passes.values import (
    either_order,
    is_narrowing,
    is_widening,
    look_through,
    producer,
    unshaped,
)

Formulas = NDArray[np.int64]
"""[*channel axes, term, field]. An absent term has the sign 0, an absent factor the source -1."""

FORMULA = (2, 5)
"""The terms and fields of one channel."""
SIGN, SOURCES, CHANNELS = 0, slice(1, 3), slice(3, 5)
"""The fields of a term: each factor is one channel of one source."""

Depth = Literal["sums", "products", "copies"]
"""The most that a value may be made of. Anything deeper is a source, and is not looked into."""

_WIDEST = 1 << 16


class Source(NamedTuple):
    """The elements of `value`, seen as [*leading, width]."""

    value: SSAValue
    leading: Shape
    width: int


class Tracer:
    def __init__(self, dtype: str, build: CoreBuilder | None = None) -> None:
        self.build = build
        """With it, `moved * signs * table` is read as `moved * (signs * table)`."""
        self.dtype = dtype
        """A sum may be rounded to this on its way, as the result will be."""
        self.sources: list[Source] = []
        self.views: dict[Source, SSAValue] = {}
        """A value of the graph that already has a source's shape, where there is one."""
        self._traced: dict[tuple[SSAValue, int, Depth], Formulas] = {}

    def trace(self, value: SSAValue, axes: int, depth: Depth = "sums") -> Formulas:
        """The formulas of the last `axes` axes of `value`, which `can_trace` has accepted."""
        key = (value, axes, depth)
        if key not in self._traced:
            found = self._looked_into(value, axes, depth)
            self._traced[key] = self._source(value, axes) if found is None else found
        return self._traced[key]

    def _looked_into(self, value: SSAValue, axes: int, depth: Depth) -> Formulas | None:
        op = producer(value, core.Computation)
        if not op or not all(
            can_trace(v, 1 if isinstance(op, core.Reshape) else axes) for v in op.operands
        ):
            return None
        found = self._arithmetic(value, axes, depth)
        found = self._moved(value, axes, depth) if found is None else found
        # A factor joined from several tensors, as axial RoPE's cache is, counts as one.
        if found is not None and depth == "copies" and np.ptp(found[..., 0, SOURCES.start]):
            return None
        return found

    def _source(self, value: SSAValue, axes: int) -> Formulas:
        leading, channels = _split(type_of(value).shape, axes)
        source = Source(unshaped(value), _without_leading_ones(leading), math.prod(channels))
        if source not in self.sources:
            self.sources.append(source)
        if axes == 1:
            self.views.setdefault(source, value)
        formulas = np.zeros((source.width, *FORMULA), np.int64)
        formulas[..., SOURCES] = -1
        formulas[:, 0, :2] = 1, self.sources.index(source)
        formulas[:, 0, CHANNELS.start] = np.arange(source.width)
        return formulas.reshape((*channels, *FORMULA))

    def _arithmetic(self, value: SSAValue, axes: int, depth: Depth) -> Formulas | None:
        op = value.owner
        if isinstance(op, core.Add | core.Sub) and depth == "sums":
            lhs, rhs = (self.trace(operand, axes, "products") for operand in op.operands)
            if not (are_products(lhs).all() and are_products(rhs).all()):
                return None
            lhs, rhs = np.broadcast_arrays(lhs, _negated(rhs) if isinstance(op, core.Sub) else rhs)
            return np.stack([lhs[..., 0, :], rhs[..., 0, :]], axis=-2)
        if isinstance(op, core.Mul) and depth == "products":
            traced = (self.trace(operand, axes, "copies") for operand in self._factors(op))
            lhs, rhs = np.broadcast_arrays(*traced)
            product = lhs.copy()
            product[..., SIGN] *= rhs[..., SIGN]
            for field in (SOURCES, CHANNELS):
                product[..., field.start + 1] = rhs[..., field.start]
            return product
        return None

    def _factors(self, product: core.Mul) -> Sequence[SSAValue]:
        if not self.build or not (found := moved_factor(product)):
            return product.operands
        moved, *others = found
        return moved, self.build.mul(*(self.build.cast(other, "fp32") for other in others))

    def _moved(self, value: SSAValue, axes: int, depth: Depth) -> Formulas | None:
        """Through an op that only moves, repeats or negates channels."""
        op, shape = value.owner, type_of(value).shape
        (leading, channels), first = _split(shape, axes), len(shape) - axes

        def operands() -> list[Formulas]:
            assert isinstance(op, core.Computation)
            return [self.trace(operand, axes, depth) for operand in op.operands]

        match op:
            case core.Neg():
                return _negated(*operands())
            case core.Cast() if is_widening(op):
                return operands()[0]
            case core.Cast() if is_narrowing(op) and (op.type.dtype, depth) == (self.dtype, "sums"):
                return inner if are_products(inner := operands()[0]).all() else None
            case core.Reshape() if kept := _axes_before_reshape(op, leading):
                return self.trace(op.input, kept, depth).reshape((*channels, *FORMULA))
            case core.Broadcast() if _keeps_leading(op.input, axes, leading):
                return np.broadcast_to(operands()[0], (*channels, *FORMULA))
            case core.Transpose() if first >= 0 and op.attrs.axes[:first] == (*range(first),):
                order = [axis - first for axis in op.attrs.axes[first:]]
                return operands()[0].transpose(*order, axes, axes + 1)
            case core.Reverse() if all(axis >= first for axis in op.attrs.axes):
                return np.flip(operands()[0], tuple(axis - first for axis in op.attrs.axes))
            case core.Concat() if op.attrs.axis >= first:
                return np.concatenate(operands(), op.attrs.axis - first)
            case core.Slice() if op.attrs.axis >= first:
                return operands()[0][_index(op.attrs, first)]
            case core.Scatter() if op.attrs.axis >= first:
                base, update = operands()
                base = base.copy()
                base[_index(op.attrs, first)] = update
                return base
        return None


def moved_factor(product: core.Mul) -> tuple[SSAValue, SSAValue, SSAValue] | None:
    """Its three factors, if the first is a tensor whose channels were moved, as by `roll`."""
    for inner, last in either_order(product):
        for moved, other in either_order(producer(inner, core.Mul)):
            if producer(unshaped(moved), (core.Concat, core.Reverse)):
                return moved, other, last
    return None


def can_trace(value: SSAValue, axes: int) -> bool:
    return 0 < (static_size(type_of(value).shape[-axes:]) or 0) <= _WIDEST


def are_products(formulas: Formulas) -> NDArray[np.bool_]:
    """For each channel, whether its first term has two factors."""
    return formulas[..., 0, SOURCES.start + 1] >= 0


def may_hold_sums(value: SSAValue, steps: int = 6) -> bool:
    """A quick test, before any tracing: whether it is put together from sums of two products."""
    if total := producer(value, (core.Add, core.Sub)):
        moves = (core.Neg, core.Cast, core.Reshape, core.Slice, core.Concat)
        return all(isinstance(look_through(v, moves).owner, core.Mul) for v in total.operands)
    op = producer(value, (core.Concat, core.Scatter, core.Reshape, core.Cast))
    return bool(op and steps and any(may_hold_sums(v, steps - 1) for v in op.operands))


def _split(shape: Shape, axes: int) -> tuple[Shape, tuple[int, ...]]:
    """The leading axes and the channel axes. Broadcasting would add any that are missing."""
    padded = (1,) * (axes - len(shape)) + shape
    return padded[:-axes], tuple(map(int, padded[-axes:]))


def _without_leading_ones(shape: Shape) -> Shape:
    return next((shape[axis:] for axis, dim in enumerate(shape) if dim != 1), ())


def _keeps_leading(value: SSAValue, axes: int, leading: Shape) -> bool:
    own = type_of(value).shape[:-axes]
    return can_trace(value, axes) and _without_leading_ones(own) == _without_leading_ones(leading)


def _axes_before_reshape(op: core.Reshape, leading: Shape) -> int | None:
    """How many of the input's axes became the channel axes, if the others stayed as they were."""
    counts = range(1, type_of(op.input).rank + 1)
    return next((axes for axes in counts if _keeps_leading(op.input, axes, leading)), None)


def _index(part: core.Range, first: int) -> tuple[slice, ...]:
    return (*[slice(None)] * (part.axis - first), slice(part.start, part.stop, part.step))


def _negated(formulas: Formulas) -> Formulas:
    negated = formulas.copy()
    negated[..., SIGN] *= -1
    return negated
