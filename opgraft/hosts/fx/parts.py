"""The graphs of one traced module."""

from __future__ import annotations

from torch.fx import GraphModule


def parts_of(module: GraphModule) -> list[GraphModule]:
    """Itself, and the branches and bodies inside it."""
    return [child for child in module.modules() if isinstance(child, GraphModule)]
