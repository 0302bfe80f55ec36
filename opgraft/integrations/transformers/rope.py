"""The lengths at which a model's step changes in Python, as a RoPE that scales with them does."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from opgraft.hosts.fx.recording import CannotRecord

_THRESHOLD = "original_max_position_embeddings"


def scaled_ropes(modules: Iterable[nn.Module]) -> Iterator[tuple[Any, str]]:
    """Those that replace their own frequencies as a text grows, each with its type."""
    for module in modules:
        if types := vars(module).get("rope_type"):
            for name in types.values() if isinstance(types, dict) else [types]:
                if "dynamic" in name or name == "longrope":
                    yield module, name


def freeze_ropes(copy: nn.Module) -> None:
    """They then use the frequencies that they have, which holds for `steps_alike`."""
    for module, _ in scaled_ropes(copy.modules()):
        module.forward = MethodType(inspect.unwrap(type(module).forward), module)


def steps_alike(config: Any, modules: Iterable[nn.Module], lengths: Iterable[int]) -> float:
    """How many of the next steps cross no threshold. The one that does is transformers' to take.

    `lengths` are the tokens that the next step sees, by each of the ways in which models count.
    """
    lengths = list(lengths)
    thresholds = {getattr(config, name, None) for name in (_THRESHOLD, "max_position_embeddings")}
    for module, name in scaled_ropes(modules):
        if name == "longrope":
            parameters = module.config.rope_parameters
            groups = (parameters, *parameters.values())
            thresholds |= {group.get(_THRESHOLD) for group in groups if isinstance(group, dict)}
        elif max(lengths) > (limit := module.original_max_seq_len):
            raise CannotRecord(f"a dynamic RoPE changes with every token past {limit:,}")
        else:
            thresholds.add(limit)
    left = (t + 1 - length for t in thresholds if isinstance(t, int) for length in lengths)
    return min((steps for steps in left if steps >= 0), default=math.inf)
