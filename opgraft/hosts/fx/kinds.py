"""What kind of op a node is, and what lies behind its views and lookups."""

from __future__ import annotations

import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.call import by_name
from opgraft.hosts.fx.types import ir_type, shape_of
from opgraft.ir import core
from opgraft.ir.types import INDEX_DTYPES, TensorType

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = (aten.view, aten.reshape, internals.unsafe_view, aten.squeeze, aten.unsqueeze)
COPIES = (aten.clone, aten.alias, aten.detach)
CASTS = (prims.convert_element_type, internals.to_copy)


def kind_of(node: Any) -> Any:
    target = getattr(node, "target", None)
    return getattr(target, "overloadpacket", target)


class Nodes:
    """Looks back through a graph, but not past a barrier: `hidden` nodes are of no kind."""

    def __init__(self, hidden: Container[Node]) -> None:
        self.hidden = hidden

    def kind(self, node: Any) -> Any:
        return kind_of(node) if isinstance(node, Node) and node not in self.hidden else None

    def arguments(self, node: Any, *kinds: Any) -> list[Any]:
        """In the order of its schema. Empty if it is of another kind."""
        is_one = self.kind(node) in kinds
        return [*by_name(node.target, node.args, node.kwargs).values()] if is_one else []

    def unshaped(self, node: Any, casts: bool = False) -> Any:
        """The same elements in the same order, before reshapes and copies."""
        while (kind := self.kind(node)) in (*RESHAPES, *COPIES) or (casts and kind in CASTS):
            if node.target is aten.view.dtype:
                break
            node = node.args[0]
        return node

    def item(self, node: Any, kind: Any, index: int) -> Any:
        """The call of which it is that result, or None."""
        is_item = self.kind(node) is operator.getitem and node.args[1] == index
        return node.args[0] if is_item and self.kind(node.args[0]) is kind else None

    def lookup(self, node: Any) -> tuple[Any, Any]:
        """The table and the ids of `table[ids]`, or None twice."""
        table, ids = None, [None]
        if found := self.arguments(node, aten.index):
            table, ids = found
        elif (found := self.arguments(node, aten.index_select)) and found[1] == 0:
            table, ids = found[0], found[2:]
        return (table, ids[0]) if len(ids) == 1 and holds(ids[0], INDEX_DTYPES) else (None, None)

    def unclamped(self, ids: Node, count: Any) -> tuple[Node, core.Outside]:
        """The ids before they were held to a table of `count` rows."""
        inner, bounds = self.unshaped(ids), {}
        while (kind := self.kind(inner)) in (aten.clamp_min, aten.clamp_max) and kind not in bounds:
            bounds[kind], inner = inner.args[1], self.unshaped(inner.args[0])
        if not bounds and (found := self.arguments(inner, aten.clamp)):
            inner, least, most = self.unshaped(found[0]), *found[1:]
            bounds = {aten.clamp_min: least, aten.clamp_max: most}
        if bounds == {aten.clamp_min: 0, aten.clamp_max: count - 1}:
            return inner, "clamp"
        return self.unshaped(ids), "nan"

    def counts_up(self, node: Any) -> bool:
        """Whether it is 0, 1, 2 and so on."""
        steps = self.unshaped(node)
        is_iota = self.kind(steps) is prims.iota
        return is_iota and (steps.kwargs["start"], steps.kwargs["step"]) == (0, 1)

    def filled_with(self, node: Any) -> Any:
        """The number in each of its elements, or None."""
        found = self.arguments(node, aten.full, aten.scalar_tensor)
        return found[self.kind(node) is aten.full] if found else None


def holds(node: Any, dtypes: Container[str]) -> bool:
    type_ = ir_type(node) if isinstance(node, Node) else None
    return isinstance(type_, TensorType) and type_.dtype in dtypes


def is_last(axis: int, node: Node) -> bool:
    rank = len(shape_of(node))
    return rank > 0 and axis in (-1, rank - 1)
