"""The places in a graph that no match and no merge may cross."""

from __future__ import annotations

import torch
from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Graph, Node

_COLLECTIVES = ("_c10d_functional", "c10d_functional", "c10d", "_dtensor", "symm_mem")


def barrier_at(node: Node) -> str | None:
    """What a call is, in the user's terms, if the work on its two sides must stay there."""
    namespace = getattr(node.target, "namespace", None)
    # Ranks with uneven shards may graft differently, and must still communicate in one order.
    if namespace in _COLLECTIVES:
        return "a collective"
    if _orders_streams(node):
        return "a wait between streams"
    return "an in-place write" if is_mutation_op(node) else None


def has_streams(graph: Graph) -> bool:
    return any(stream_of(node) is not None or _orders_streams(node) for node in graph.nodes)


def _orders_streams(node: Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return str(node.target.name()) == "control_deps"
    return getattr(node.target, "namespace", None) == "streams"


def stream_of(node: Node) -> int | None:
    """Dynamo's number for the stream of a `with` block inside the compiled code."""
    stream: int | None = node.meta.get("custom", {}).get("stream")
    return stream
