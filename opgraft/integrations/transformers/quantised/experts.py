"""Gives the experts of a block-FP8 checkpoint a forward in plain ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opgraft.integrations.transformers.quantised.checkpoints import NotRead
from opgraft.integrations.transformers.stock import has_experts, run_grouped

_SCALE = "_scale_inv"


def fp8_stacks(module: Any) -> list[str]:
    """The names of its stacks of codes, if it is a module of such experts."""
    stacks = [name for name, own in module.named_parameters(recurse=False) if own.ndim == 3]
    stacks = [name for name in stacks if name + _SCALE in stacks]
    if not stacks or not has_experts(module) or getattr(module, stacks[0]).itemsize > 1:
        return []
    for codes, scale in ((getattr(module, n), getattr(module, n + _SCALE)) for n in stacks):
        block = getattr(module, "block_size", None)
        sides = zip(codes.shape[1:], scale.shape[1:], block or (None, None), strict=True)
        fits = all(size == count * (side or size // count) for size, count, side in sides)
        if not fits or codes.dtype != torch.float8_e4m3fn or scale.dtype == torch.uint8:
            raise NotRead(f"a {type(module).__name__} has codes or blocks that are not FP8's")
    return stacks


def run_experts(
    module: Any, stacks: list[str], hidden_states: Tensor, *routing: Any, **named: Any
) -> Any:
    """Its own kernels also round the activation. Its dense load does not, and neither do we.

    A compiled step reads the codes of the chosen experts alone, and makes no dense stack.
    """
    dtype = hidden_states.dtype
    dense = {n: _dense(getattr(module, n), getattr(module, n + _SCALE), dtype) for n in stacks}
    return run_grouped(module, dense, hidden_states, *routing, **named)


def _dense(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    (experts, rows, cols), values = scale.shape, codes.to(dtype)
    blocks = values.view(experts, rows, -1, cols, codes.shape[2] // cols)
    return blocks.mul_(scale.float()[:, :, None, :, None]).view(codes.shape)
