"""Reads the ATen ops that choose experts: a top-k, a limit on groups, and lookups by the ids."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opgraft.hosts.fx.attention import number_of
from opgraft.hosts.fx.call import Call, finite
from opgraft.hosts.fx.kinds import Nodes, holds, is_last
from opgraft.hosts.fx.types import shape_of
from opgraft.ir import core
from opgraft.ir.op import Op
from opgraft.ir.types import FLOAT_DTYPES

aten = torch.ops.aten


def ids_in(call: Call, ids: Node, like: Node) -> SSAValue:
    return call.build.reshape(call.value(ids), shape_of(like))


def read(call: Call, nodes: Nodes) -> Op[Any] | None:
    """None if it is no such op."""
    node = call.node
    for index in (0, 1):
        if top_k := nodes.item(node, aten.topk, index):
            return _top_k(call, nodes.arguments(top_k, aten.topk), wants_ids=bool(index))
    if call.result.dtype not in FLOAT_DTYPES:
        return None
    if (largest := nodes.item(node, aten.max, 0)) and largest.target is aten.max.dim:
        source, axis, _ = nodes.arguments(largest, aten.max)
        if shape_of(source):
            return call.make(
                core.Reshape, call.build.reduce(core.Amax, call.tensor(source), [axis])
            )
    if found := nodes.arguments(node, aten.gather):
        source, axis, ids, _ = found
        if is_last(axis, source) and shape_of(source)[:-1] == shape_of(ids)[:-1]:
            return call.make(core.Gather, call.tensor(source), call.value(ids))
    table, given = nodes.lookup(node)
    if table is not None and isinstance(count := shape_of(table)[0], int):
        ids, outside = nodes.unclamped(given, count)
        operands = call.tensor(table), ids_in(call, ids, given)
        return call.make(core.Take, *operands, attrs=core.Indexing(outside))
    return _kept_groups(call, nodes) if node.target is aten.where.self else None


def _top_k(call: Call, arguments: list[Any], wants_ids: bool) -> Op[Any] | None:
    """An order that is left open may as well be sorted."""
    source, count, axis, largest, _ = arguments
    if not (
        holds(source, FLOAT_DTYPES) and is_last(axis, source) and largest and type(count) is int
    ):
        return None
    scores = call.value(source)
    if wants_ids:
        return call.make(core.TopK, scores, attrs=core.Count(count))
    ids = call.build.computed(core.TopK, scores, attrs=core.Count(count))
    return call.make(core.Gather, scores, ids)


def _kept_groups(call: Call, nodes: Nodes) -> Op[Any] | None:
    """`scores.masked_fill(~mask, number)`, where the mask has ones at whole groups."""
    mask, *sides = list[Any](call.node.args)
    if nodes.kind(mask) in (aten.bitwise_not, aten.logical_not) and holds(mask.args[0], ["bool"]):
        mask, sides = mask.args[0], sides[::-1]
    scores, number = sides[0], number_of(sides[1])
    spread = nodes.unshaped(mask, casts=True)
    if number is None or not shape_of(mask) == shape_of(scores) == call.result.shape != ():
        return None
    (*tokens, experts), size = shape_of(mask), 1
    if nodes.kind(spread) is aten.expand and len(shape_of(spread)) > 1:
        *outer, size = shape_of(spread)  # type: ignore[assignment]
        if shape_of(spread.args[0]) != (*outer, 1):
            return None
        spread = nodes.unshaped(spread.args[0], casts=True)
    kept = _ones_at(spread, nodes)
    if kept is None or not isinstance(experts, int) or not isinstance(size, int):
        return None
    if shape_of(spread) != (*tokens, experts // size) or [*shape_of(kept)[:-1]] != tokens:
        return None
    groups = core.Groups(experts // size, None if number == -math.inf else finite(number))
    return call.make(core.KeepGroups, call.promoted(scores), call.value(kept), attrs=groups)


def _ones_at(node: Node, nodes: Nodes) -> Node | None:
    """The indices, if it is 1 at those along its last axis and 0 elsewhere."""
    if found := nodes.arguments(node, aten.scatter):
        zeros, axis, ids, one, *reduces = found
        fits = nodes.filled_with(zeros) == 0 and one == 1 and is_last(axis, node)
        return ids if fits and not reduces else None
    # Inductor spells a scatter of one index as a comparison.
    test, *sides = nodes.arguments(node, aten.where) or [None]
    if [*map(nodes.filled_with, sides)] != [1, 0] or nodes.kind(test) is not aten.eq:
        return None
    ids, steps = test.args
    ids = ids.args[0] if nodes.kind(ids) is aten.expand else ids
    in_a_row = nodes.counts_up(steps) and shape_of(nodes.unshaped(steps)) == shape_of(steps)[-1:]
    return ids if in_a_row and shape_of(ids)[-1:] == (1,) else None
