"""The dynamic sizes of a graph, and the guards that bound them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true

from opgraft.hosts.fx.internals import StatelessSymbolicContext, expr_of, hint_of, tracked_fakes_of
from opgraft.hosts.fx.types import dim_of
from opgraft.ir.sizes import Polynomial
from opgraft.ir.types import Dim

_SMALLEST_DYNAMIC_SIZE = 2


class Sizes:
    def __init__(self, graph: Graph, may_guard: bool) -> None:
        """An exported graph may not: nothing would trace it again for the other sizes."""
        self._may_guard = may_guard
        values = (node.meta.get("val") for node in graph.nodes)
        tensors = (v for v in values if isinstance(v, torch.Tensor) and not v.is_nested)
        self.by_name = {dim_of(size): size for tensor in tensors for size in tensor.shape}
        self._apart: list[tuple[torch.SymInt, int]] = []

    def typical(self, dims: Sequence[Dim]) -> int | None:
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
        return dim if isinstance(dim, int) else self.by_name[dim]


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
