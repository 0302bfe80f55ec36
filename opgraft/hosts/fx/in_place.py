"""Lets grafted calls write into their caches, where Inductor can prove that nobody could tell."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor.fx_utils import get_node_storage
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opgraft.hosts.fx.grafter import Graft
from opgraft.hosts.fx.strides import memory_order

aten = torch.ops.aten


def update_in_place(graph: Graph, grafts: Sequence[Graft]) -> None:
    updating = [graft for graft in grafts if graft.op.updates]
    for graft in updating:
        _make_mutable(graft)
    if updating:
        _count_together(graph)


def _make_mutable(graft: Graft) -> None:
    """Inductor copies a cache first if its old contents are still needed."""
    call, count = graft.call, len(graft.op.updates)
    operands = cast(list[Node], call.args[0])
    read, written = operands[:-count], operands[-count:]
    storages = [get_node_storage(operand) for operand in operands]
    for cache, result in zip(written, call.meta["val"][-count:], strict=True):
        if storages.count(get_node_storage(cache)) > 1 or not _can_stand_for(cache, call, result):
            return
    indices = {f"_written_{index}_base_index": index for index in range(count)}
    named: dict[str, Any] = {"operands": read, "spec": call.args[1], "_all_bases": written}
    call.args = (getattr(torch.ops.opgraft, f"{graft.op.pattern()}_in_place").default,)
    call.target, call.kwargs = auto_functionalized_v2, named | indices | {"_written_length": count}
    call.meta["val"] = tuple(call.meta["val"])


def _can_stand_for(cache: Node, call: Node, result: torch.Tensor) -> bool:
    """Inductor's copy of it would be wrong unless it starts its storage, so it must need none."""
    value, others = cache.meta["val"], [user for user in cache.users if user is not call]
    needs_no_copy = bool(others) and all(_is_copy_back(u) and u.args[0] is cache for u in others)
    return (
        is_non_overlapping_and_dense_or_false(value)
        and memory_order(value) == memory_order(result)
        and (needs_no_copy or statically_known_true(value.storage_offset() == 0))
    )


def _is_copy_back(node: Node) -> bool:
    return node.target is aten.copy_.default and cast(Node, node.args[0]).op == "placeholder"


def _count_together(graph: Graph) -> None:
    """Each layer's cache may count its own tokens. One launch can add to all of the counters."""
    steps: dict[object, list[Node]] = {}
    copies = list(
        filter(_is_copy_back, graph.find_nodes(op="call_function", target=aten.copy_.default))
    )
    for copy in copies:
        counter, total = cast(Sequence[Node], copy.args[:2])
        if total.target is aten.add.Tensor and len(total.users) == 1 and not total.kwargs:
            value, (first, step) = counter.meta["val"], total.args
            if (
                first is counter
                and type(step) is int
                and not value.ndim
                and value.dtype == torch.int64
            ):
                steps.setdefault((value.device, step), []).append(total)
    for totals in steps.values():
        if len(totals) > 1:
            with graph.inserting_before(min(copies)):
                counters = [total.args[0] for total in totals]
                added = graph.call_function(aten._foreach_add.Scalar, (counters, totals[0].args[1]))
                added.meta["val"] = [total.meta["val"] for total in totals]
                for index, total in enumerate(totals):
                    part = graph.call_function(operator.getitem, (added, index))
                    total.replace_all_uses_with(part, propagate_meta=True)
                    graph.erase_node(total)
