"""A graph's traced sizes and strides, and the guards that bound its dynamic sizes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true
from xdsl.ir import SSAValue

from opgraft.hosts.fx.internals import StatelessSymbolicContext, expr_of, hint_of, tracked_fakes_of
from opgraft.hosts.fx.types import dim_of
from opgraft.ir.host import Facts
from opgraft.ir.sizes import Polynomial
from opgraft.ir.types import Dim

_SMALLEST_DYNAMIC_SIZE = 2
_ANY_LARGE_SIZE = 1 << 12


class TracedSizes(Facts):
    def __init__(self, graph: Graph, may_guard: bool) -> None:
        """An exported graph may not: nothing would trace it again for the other sizes."""
        self._may_guard = may_guard
        values = (node.meta.get("val") for node in graph.nodes)
        tensors = (v for v in values if isinstance(v, torch.Tensor) and not v.is_nested)
        self._by_name = {dim_of(size): size for tensor in tensors for size in tensor.shape}
        self._apart: list[tuple[torch.SymInt, int]] = []

    def typical_size(self, dims: Sequence[Dim]) -> int | None:
        """None for a size that depends on data."""
        product = self._product(dims)
        return product if isinstance(product, int) else hint_of(product)

    def assume_at_most(self, dims: Sequence[Dim], bound: int) -> bool:
        """Adds a guard, so that a call on the other side of `bound` gets a graph of its own."""
        product = self._product(dims)
        if statically_known_true(product <= bound):
            return True
        if isinstance(product, int) or hint_of(product) is None or not self._may_guard:
            return False
        return not _forbids(product, bound) and bool(product <= bound)

    def set_apart(self, dims: Sequence[Dim], counts: Sequence[int]) -> bool:
        """Not for a size that the user has marked, which no guard may pin to one value."""
        product = self._product(dims)
        if isinstance(product, int):
            return True
        if hint_of(product) is None or not self._may_guard:
            return False
        symbols = expr_of(product).free_symbols
        if any(own & symbols for own, _ in _marked_sizes(product)):
            return False
        self._apart += [(product, count) for count in counts]
        return True

    def guard_counts(self) -> None:
        """It comes last, since a size that is pinned loses the name that the IR knows it by."""
        for product, count in self._apart:
            bool(product == count)

    def _product(self, dims: Sequence[Dim]) -> Any:
        return math.prod(map(self._size, dims))

    def _size(self, dim: Dim) -> Any:
        if isinstance(dim, Polynomial):
            return dim.evaluate(self._size)
        return dim if isinstance(dim, int) else self._by_name[dim]


def hints(sizes: Sequence[int | torch.SymInt]) -> tuple[Any, ...]:
    """As they were traced. One that depends on data is None."""
    return tuple(size if isinstance(size, int) else hint_of(size) for size in sizes)


def describe_marks(inputs: Sequence[Any]) -> str:
    """The dims that the user has marked, on which it depends which guards we may add."""
    sizes = (value for value in inputs if isinstance(value, torch.SymInt))
    return next((repr(_marked_sizes(size)) for size in sizes), "")


def _forbids(size: torch.SymInt, bound: int) -> bool:
    """`mark_dynamic` makes a guard an error if it narrows a given range or leaves one value."""
    symbols = expr_of(size).free_symbols
    marks = [mark for marked, mark in _marked_sizes(size) if marked & symbols]
    if any(isinstance(mark, StrictMinMaxConstraint) for mark in marks):
        return True
    smallest = dict.fromkeys(symbols, _SMALLEST_DYNAMIC_SIZE)
    steps = (expr_of(size).subs({**smallest, s: _SMALLEST_DYNAMIC_SIZE + 1}) for s in symbols)
    return bool(marks) and hint_of(size) <= bound and any(step > bound for step in steps)


def _marked_sizes(size: torch.SymInt) -> list[tuple[set[Any], Any]]:
    """The symbols of each input dim that the user has marked, with the mark."""
    return [
        (expr_of(dim).free_symbols, mark)
        for tracked in tracked_fakes_of(size) or ()
        if isinstance(tracked.fake, torch.Tensor)
        if isinstance(context := tracked.symbolic_context, StatelessSymbolicContext)
        for dim, mark in zip(list[Any](tracked.fake.shape), context.constraint_sizes, strict=False)
        if isinstance(dim, torch.SymInt) and mark is not None and not mark.warn_only
    ]


class RealStrides(Facts):
    """For an op with no graph, whose operands are real tensors."""

    def __init__(self, tensors: Mapping[SSAValue, torch.Tensor]) -> None:
        self.tensors = tensors

    def contiguous_axis(self, value: SSAValue) -> int | None:
        return contiguous_axis(self.tensors[value])


def contiguous_axis(tensor: torch.Tensor) -> int | None:
    dense = [axis for axis in range(tensor.ndim) if _is_one(tensor.stride()[axis])]
    # An axis of size 1 has any stride, so prefer a longer one.
    return max(dense, key=lambda axis: not _is_one(tensor.shape[axis]), default=None)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """A dense tensor's axes, outermost first. Those of size 1 stay where they are."""
    long = [axis for axis in range(tensor.ndim) if not _is_one(tensor.shape[axis])]
    by_stride = iter(sorted(long, key=lambda axis: -_magnitude(tensor.stride()[axis])))
    return [next(by_stride) if axis in long else axis for axis in range(tensor.ndim)]


def _magnitude(stride: int | torch.SymInt) -> int:
    """Each dense stride is a multiple of the next, so any valid sizes put them in one order."""
    if isinstance(stride, int):
        return stride
    if (hint := hint_of(stride)) is not None:
        return int(hint)
    expression = expr_of(stride)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _ANY_LARGE_SIZE)))


def _is_one(size: int | torch.SymInt) -> bool:
    return statically_known_true(size == 1)


def generic_shape(node: Node) -> tuple[int, ...]:
    """With a large odd number for each dynamic factor, so that no two sizes agree by chance."""

    def number(factor: Any) -> int:
        if factor.is_Integer:
            return int(factor)
        if factor.is_Mul and all(not own.is_number or own.is_Integer for own in factor.args):
            return abs(math.prod(map(number, factor.args)))
        return zlib.crc32(str(factor).encode()) | 1 << 32 | 1

    return tuple(n if isinstance(n, int) else number(expr_of(n)) for n in node.meta["val"].shape)
