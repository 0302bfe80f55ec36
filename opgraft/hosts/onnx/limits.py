"""Refuses a model that is too large to work on, before any work is done on it."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from opgraft.hosts.onnx.signature import DOMAIN

MOST_NODES = 1_000_000
MOST_LEVELS = 30
"""Protobuf itself reads only a few more."""
TOO_DEEP = f"its bodies and function calls nest more than {MOST_LEVELS} deep, which is our limit"


def check_size(model: onnx.ModelProto) -> None:
    """Each call of a function counts with the function's nodes."""
    # A node of ours counts as one, so that no rewrite takes a model past a limit.
    functions = {(f.domain, f.name, f.overload): f for f in model.functions if f.domain != DOMAIN}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], level: int) -> tuple[int, int]:
        """How many they are, and how many levels lie below them."""
        count = depth = 0
        if level > MOST_LEVELS:
            raise ValueError(TOO_DEEP)
        for node in nodes:
            bodies = (g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs))
            inner = [measure(body.node, level + 1) for body in bodies]
            if (id_ := (node.domain, node.op_type, node.overload)) in functions:
                if id_ not in measured:
                    measured[id_] = measure(functions[id_].node, level + 1)
                inner.append(measured[id_])
            count += 1 + sum(nodes_within for nodes_within, _ in inner)
            depth = max([depth, *(levels + 1 for _, levels in inner)])
            if count > MOST_NODES:
                raise ValueError(f"it has more than {MOST_NODES:,} nodes, which is our limit")
        if level + depth > MOST_LEVELS:
            raise ValueError(TOO_DEEP)
        return count, depth

    measure(model.graph.node, 0)
