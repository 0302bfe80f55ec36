"""Each layer's cache may count its own tokens. One launch can add to all of those counters."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from opgraft.hosts.fx.in_place import is_copy_back

aten = torch.ops.aten


def count_together(graph: Graph) -> None:
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    alike = defaultdict[tuple[torch.device, int], list[Node]](list)
    for copy in filter(is_copy_back, copies):
        counter, total = copy.args[:2]
        if _is_step_of(counter, total):
            alike[counter.meta["val"].device, total.args[1]].append(total)
    for (_, step), totals in alike.items():
        if len(totals) > 1:
            with graph.inserting_before(min(copies)):
                _add_at_once(graph, totals, step)


def _is_step_of(counter: Any, total: Any) -> bool:
    value = counter.meta["val"]
    if value.ndim or value.dtype != torch.int64 or len(total.users) > 1 or total.kwargs:
        return False
    adds = total.target is aten.add.Tensor and total.args[0] is counter
    return adds and type(total.args[1]) is int


def _add_at_once(graph: Graph, totals: list[Node], step: int) -> None:
    added = graph.call_function(aten._foreach_add.Scalar, ([t.args[0] for t in totals], step))
    added.meta["val"] = [total.meta["val"] for total in totals]
    for index, total in enumerate(totals):
        part = graph.call_function(operator.getitem, (added, index))
        total.replace_all_uses_with(part, propagate_meta=True)
        graph.erase_node(total)
