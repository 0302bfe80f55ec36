"""Lets grafted calls write into their KV caches, and advances the caches' token counters."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.grafter import Graft
from opgraft.hosts.fx.internals import auto_functionalized_v2, get_node_storage, mutated_list
from opgraft.hosts.fx.sizes import memory_order

aten = torch.ops.aten


def are_unaliased(caches: Sequence[Node]) -> bool:
    """Whether each is dense, and is no view, and has a storage of its own."""
    is_dense = all(internals.is_non_overlapping_and_dense_or_false(c.meta["val"]) for c in caches)
    is_view = any(getattr(cache.target, "is_view", False) for cache in caches)
    return is_dense and not is_view and len(set(map(get_node_storage, caches))) == len(caches)


def update_in_place(graft: Graft) -> None:
    """Inductor copies a cache first if it is still needed. A call that we leave copies them all."""
    call, count = graft.call, len(graft.op.updates)
    operands = cast(list[Node], call.args[0])
    read, written = operands[:-count], operands[-count:]
    is_also_read = not set(map(get_node_storage, read)).isdisjoint(map(get_node_storage, written))
    results = range(len(graft.op.results))[-count:]
    if is_also_read or not are_unaliased(written):
        return
    if not all(_can_hold(call, *pair) for pair in zip(results, written, strict=True)):
        return
    call.kwargs = {"operands": read, "spec": call.args[1], **mutated_list("written", written)}
    call.args = (getattr(torch.ops.opgraft, f"{graft.op.pattern()}_in_place").default,)
    call.target = auto_functionalized_v2
    call.meta["val"] = tuple(call.meta["val"])


def _can_hold(call: Node, result: int, cache: Node) -> bool:
    """Two things that Inductor would get wrong are ruled out.

    It lets a later write to the cache reach readers of this result, and its copy of a tensor that
    does not start its storage has other elements.
    """
    value, others = cache.meta["val"], [user for user in cache.users if user is not call]
    writes = [user for user in others if is_copy_back(user) and user.args[0] is cache]
    needs_no_copy = bool(writes) and writes == others
    return (
        all(_is_result(cast(Node, write.args[1]), call, result) for write in writes)
        and memory_order(value) == memory_order(call.meta["val"][result])
        and (needs_no_copy or statically_known_true(value.storage_offset() == 0))
    )


def _is_result(node: Node, call: Node, index: int) -> bool:
    while node.target is aten.clone.default:
        node = cast(Node, node.args[0])
    return node.target is operator.getitem and node.args == (call, index)


def is_copy_back(node: Node) -> bool:
    """How a functional graph ends a write to one of its inputs."""
    return node.target is aten.copy_.default and cast(Node, node.args[0]).op == "placeholder"


def fuse_counter_updates(graph: Graph) -> None:
    """Each layer's cache may count its own tokens. One launch can add to all of those counters."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    alike = defaultdict[tuple[torch.device, int], list[Node]](list)
    for copy in filter(is_copy_back, copies):
        counter, total = copy.args[:2]
        if _is_increment_of(counter, total):
            alike[counter.meta["val"].device, total.args[1]].append(total)
    for (_, step), totals in alike.items():
        if len(totals) > 1:
            with graph.inserting_before(min(copies)):
                _foreach_add(graph, totals, step)


def _is_increment_of(counter: Any, total: Any) -> bool:
    value = counter.meta["val"]
    if value.ndim or value.dtype != torch.int64 or len(total.users) > 1 or total.kwargs:
        return False
    adds = total.target is aten.add.Tensor and total.args[0] is counter
    return adds and type(total.args[1]) is int


def _foreach_add(graph: Graph, totals: list[Node], step: int) -> None:
    added = graph.call_function(internals.foreach_add, ([t.args[0] for t in totals], step))
    added.meta["val"] = [total.meta["val"] for total in totals]
    for index, total in enumerate(totals):
        part = graph.call_function(operator.getitem, (added, index))
        total.replace_all_uses_with(part, propagate_meta=True)
        graph.erase_node(total)
