"""What a node says with no weight at hand: its sizes, its constant values, or the view it takes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.call import by_name
from opgraft.hosts.fx.kinds import COPIES, RESHAPES, kind_of
from opgraft.hosts.fx.quantised import views
from opgraft.hosts.fx.quantised.bits import Unread
from opgraft.hosts.fx.types import shape_of
from opgraft.ir.quantisation import Read

aten, prims = torch.ops.aten, torch.ops.prims

_SPLITS = (aten.split, aten.split_with_sizes, aten.unbind)
_LARGEST_CONSTANT, _MOST_CONSTANTS = 1 << 20, 256


def dtype_of(node: Node) -> torch.dtype:
    dtype: torch.dtype = node.meta["val"].dtype
    return dtype


def sizes_of(node: Node) -> tuple[int, ...]:
    shape = shape_of(node) if isinstance(node.meta.get("val"), torch.Tensor) else ("",)
    if not all(isinstance(size, int) for size in shape):
        raise Unread("its shape is dynamic")
    if 0 in shape:
        raise Unread("it is empty")
    return tuple(map(int, shape))


class Constants:
    def __init__(self) -> None:
        self._constants: dict[Node, torch.Tensor | None] = {}

    def of(self, node: Any) -> torch.Tensor | None:
        """Its values, if it is small and follows from constants alone."""
        if not isinstance(node, Node):
            return None
        if node not in self._constants:
            self._constants[node] = None
            like = node.meta.get("val")
            size = like.numel() if isinstance(like, torch.Tensor) else None
            is_small = isinstance(size, int) and 0 < size <= _LARGEST_CONSTANT
            if is_small and getattr(node.target, "namespace", "") in ("aten", "prims"):
                self._constants[node] = self._folded(node)
        return self._constants[node]

    def _folded(self, node: Node) -> torch.Tensor | None:
        if kind_of(node) is aten.lift_fresh_copy and node.all_input_nodes[0].op == "get_attr":
            literal = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))
            return None if isinstance(literal, internals.FakeTensor) else literal.cpu()
        if node.is_impure() or "empty" in str(node.target):
            return None
        if len(self._constants) > _MOST_CONSTANTS:
            return None
        if any(self.of(read) is None for read in node.all_input_nodes):
            return None
        args, kwargs = map_arg((node.args, node.kwargs), self.of)
        on_cpu = {"device": "cpu"} if "device" in kwargs else {}
        return node.target(*args, **{**kwargs, **on_cpu})  # type: ignore[operator,no-any-return]


class View(NamedTuple):
    source: Node
    change: Callable[[Read], Read]


def view_of(node: Node) -> View | None:
    kind, shape = kind_of(node), sizes_of(node)
    if kind is operator.getitem and kind_of(node.args[0]) in _SPLITS:
        return _piece(node)
    if kind in (*RESHAPES, *COPIES):
        source = node.all_input_nodes[0]
        return View(source, partial(views.reshaped, old=sizes_of(source), new=shape))
    if kind is aten.expand:
        return View(node.all_input_nodes[0], partial(views.broadcast, shape=shape))
    if kind not in (aten.permute, aten.slice, aten.select, aten.flip, prims.rev, aten.repeat):
        return None
    source, *given = by_name(node.target, node.args, node.kwargs).values()
    old = sizes_of(source)
    if len(node.all_input_nodes) > 1:
        raise Unread("its shape is dynamic")
    if kind is aten.permute:
        return View(source, partial(views.permuted, axes=given[0]))
    if kind in (aten.slice, aten.select):
        axis = given[0] % len(old)
        at = given[1] % old[axis] if kind is aten.select else 0
        cut = range(old[axis])[slice(*given[1:]) if kind is aten.slice else slice(at, at + 1)]
        return _cut(source, axis, cut, shape)
    padded = (1,) * (len(shape) - len(old)) + old

    def reordered(read: Read) -> Read:
        read = views.reshaped(read, old, padded)
        for axis, size in enumerate(padded):
            if kind is aten.repeat and shape[axis] > size:
                read = views.taken(read, axis, [*range(size)] * (shape[axis] // size))
            elif kind is not aten.repeat and {axis, axis - len(old)} & {*given[0]}:
                read = views.taken(read, axis, range(size)[::-1])
        return read

    return View(source, reordered)


def _piece(node: Node) -> View:
    split, index = list[Any](node.args)
    source, *_, axis = by_name(split.target, split.args, split.kwargs).values()
    old = sizes_of(source)
    lengths = [own.numel() * old[axis] // math.prod(old) for own in split.meta["val"]]
    cut = range(start := sum(lengths[:index]), start + lengths[index])
    return _cut(source, axis % len(old), cut, sizes_of(node))


def _cut(source: Node, axis: int, cut: range, shape: tuple[int, ...]) -> View:
    old = sizes_of(source)
    kept = (*old[:axis], len(cut), *old[axis + 1 :])
    return View(source, lambda read: views.reshaped(views.taken(read, axis, cut), kept, shape))
