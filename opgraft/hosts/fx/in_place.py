"""Lets grafted calls write into their caches. Inductor copies one first if it is still needed."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.fx_utils import get_node_storage
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgraft.hosts.fx.grafter import Graft
from opgraft.hosts.fx.strides import memory_order

aten = torch.ops.aten


def are_own_tensors(caches: Sequence[Node]) -> bool:
    """Whether each is dense, and is neither a view of another node nor a neighbour of the rest."""
    is_dense = all(is_non_overlapping_and_dense_or_false(cache.meta["val"]) for cache in caches)
    is_view = any(getattr(cache.target, "is_view", False) for cache in caches)
    return is_dense and not is_view and len(set(map(get_node_storage, caches))) == len(caches)


def update_in_place(graft: Graft) -> None:
    """Otherwise the call stays as it is, and copies its caches."""
    call, count = graft.call, len(graft.op.updates)
    operands = cast(list[Node], call.args[0])
    read, written = operands[:-count], operands[-count:]
    is_also_read = not set(map(get_node_storage, read)).isdisjoint(map(get_node_storage, written))
    results = range(len(graft.op.results))[-count:]
    if is_also_read or not are_own_tensors(written):
        return
    if not all(_can_hold(call, *pair) for pair in zip(results, written, strict=True)):
        return
    indices = {f"_written_{index}_base_index": index for index in range(count)}
    named: dict[str, Any] = {"operands": read, "spec": call.args[1], "_all_bases": written}
    call.args = (getattr(torch.ops.opgraft, f"{graft.op.pattern()}_in_place").default,)
    call.target, call.kwargs = auto_functionalized_v2, named | indices | {"_written_length": count}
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
