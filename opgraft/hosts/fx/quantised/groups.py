"""Finds a product that is taken group by group, each scaled afterwards, and then added up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opgraft.hosts.fx.call import by_name
from opgraft.hosts.fx.kinds import CASTS, COPIES, RESHAPES, kind_of
from opgraft.hosts.fx.quantised import views
from opgraft.hosts.fx.quantised.bits import Unread
from opgraft.hosts.fx.quantised.nodes import dtype_of, sizes_of
from opgraft.hosts.fx.quantised.plain_ops import Interpreter
from opgraft.hosts.fx.sizes import generic_shape
from opgraft.hosts.fx.types import dtype_name
from opgraft.ir.quantisation import Read, Term, apply, changed
from opgraft.ir.types import KERNEL_DTYPES

aten = torch.ops.aten

_VIEWS = (*RESHAPES, *COPIES, aten.permute)


class GroupedProduct(NamedTuple):
    """`sum(bmm(x, codes) * scale)` over the batch, which is the groups."""

    bmm: Any
    place: int
    """That of the codes among its operands."""
    scaled: Node
    scale: Node
    sums: Read
    """Where in the result of `bmm` each element of `scaled` is."""
    axis: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The groups, the tokens, the output channels, and the input channels in a group."""
        groups, rows, cols = generic_shape(self.bmm.args[self.place])
        tokens = generic_shape(self.bmm)[2 - self.place]
        return (groups, tokens, cols, rows) if self.place else (groups, tokens, rows, cols)

    def activation(self, hidden: Container[Node]) -> tuple[Node, tuple[int, ...] | None]:
        """The earliest node that has each token's channels in order, or else how to turn it."""
        groups, tokens, _, size = self.sizes
        axes = (1, 0, 2) if self.place else (2, 0, 1)
        way = _way_back(self.bmm.args[1 - self.place], _VIEWS, hidden)
        for end in range(len(way), 0, -1):
            places = _places(way[:end])
            if places and views.permuted(places, axes) == views.whole("", (tokens, groups, size)):
                return way[end - 1], None
        return self.bmm.args[1 - self.place], axes

    def weight(self, interpreter: Interpreter) -> Term:
        """[output channels, input channels]."""
        (groups, tokens, outputs, size), shape = self.sizes, generic_shape(self.scaled)
        *rows, last = (axis for axis in range(len(shape)) if axis != self.axis)
        order, grouped = [*rows, last, self.axis], (outputs, groups, size)
        whole, old = views.whole("", generic_shape(self.bmm)), [shape[axis] for axis in order]
        is_in_order = old[-2:] == [outputs, groups] and views.reshaped(
            views.permuted(self.sums, order), old, (tokens, outputs, groups)
        ) == views.permuted(whole, (1, 2, 0) if self.place else (2, 1, 0))
        if not is_in_order:
            raise Unread("its groups' sums do not add up to [tokens, output channels]")
        padded = (1,) * len(shape) + sizes_of(self.scale)
        if any(padded[axis - len(shape)] > 1 for axis in rows):
            raise Unread("its scales differ from token to token")

        def spread(read: Read) -> Read:
            read = views.permuted(read, (last, self.axis))
            return views.broadcast(views.reshaped(read, old[-2:], (*old[-2:], 1)), grouped)

        stored, axes = self.bmm.args[self.place], (2, 0, 1) if self.place else (1, 0, 2)
        codes = changed(
            interpreter.term(stored, sizes_of(stored)), lambda r: views.permuted(r, axes)
        )
        scale = changed(interpreter.term(self.scale, shape), spread)
        formula = apply("mul" if kind_of(self.scaled) is aten.mul else "div", codes, scale)
        return changed(formula, lambda r: views.reshaped(r, grouped, (outputs, groups * size)))


def grouped_products(total: Node, hidden: Container[Node]) -> Iterator[GroupedProduct]:
    """For a sum: one for each operand that might be the codes."""
    source, axes, *_ = by_name(total.target, total.args, total.kwargs).values()
    casts = _way_back(source, CASTS, hidden)
    scaled = casts[-1] if casts else total
    if len(axes or ()) != 1 or scaled.target not in (aten.mul.Tensor, aten.div.Tensor):
        return
    for sums, scale in (scaled.args, scaled.args[::-1])[: 1 + (kind_of(scaled) is aten.mul)]:
        way = _way_back(sums, (*_VIEWS, *CASTS), hidden)
        if not (way and kind_of(way[-1]) is aten.bmm and isinstance(scale, Node)):
            continue
        is_own = all(_readers(node) == 1 for node in (*casts, *way))
        is_whole = generic_shape(way[0]) == generic_shape(source) and source.meta["val"].ndim > 1
        if is_own and is_whole and (places := _places(way)):
            axis = axes[0] % len(places.axes)
            yield from (GroupedProduct(way[-1], at, scaled, scale, places, axis) for at in (1, 0))


def _readers(node: Node) -> int:
    return sum(kind_of(user) is not aten.sym_size for user in node.users)


def _way_back(node: Any, kinds: Sequence[object], hidden: Container[Node]) -> list[Node]:
    """From a node through ops of these kinds, as long as they are on floats and on one device."""
    way: list[Node] = []
    while isinstance(node, Node) and node not in hidden:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or dtype_name(dtype_of(node)) not in KERNEL_DTYPES:
            break
        if way and value.device != way[0].meta["val"].device:
            break
        way.append(node)
        is_view = kind_of(node) in (*kinds, aten.expand) and node.target is not aten.view.dtype
        node = node.args[0] if is_view else None
    return way


def _places(way: list[Node]) -> Read | None:
    """Where in its last node each element of its first is."""
    counts = {math.prod(generic_shape(node)) for node in way}
    if len(counts) > 1 or 0 in counts:
        return None
    read = views.whole("", generic_shape(way[-1]))
    try:
        for source, node in itertools.pairwise(way[::-1]):
            read = (
                views.permuted(read, list[Any](node.args)[1])
                if kind_of(node) is aten.permute
                else views.reshaped(read, generic_shape(source), generic_shape(node))
            )
    except Unread:
        return None
    return read
