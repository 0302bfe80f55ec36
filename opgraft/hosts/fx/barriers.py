"""The places in a graph that no match and no merge may cross."""

from __future__ import annotations

from torch.fx import Graph, Node

from opgraft.hosts.fx.internals import COLLECTIVES, control_deps, is_mutation_op


def barrier_at(node: Node) -> str | None:
    """What a call is, in the user's terms, if the work on its two sides must stay there."""
    # Ranks with uneven shards may graft differently, and must still communicate in one order.
    if getattr(node.target, "namespace", None) in COLLECTIVES:
        return "a collective"
    if _orders_streams(node):
        return "a wait between streams"
    return "an in-place write" if is_mutation_op(node) else None


def has_streams(graph: Graph) -> bool:
    return any(stream_of(node) is not None or _orders_streams(node) for node in graph.nodes)


def _orders_streams(node: Node) -> bool:
    return node.target is control_deps or getattr(node.target, "namespace", None) == "streams"


def stream_of(node: Node) -> int | None:
    """Dynamo's number for the stream of a `with` block inside the compiled code."""
    stream: int | None = node.meta.get("custom", {}).get("stream")
    return stream
