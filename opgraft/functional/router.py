from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from opgraft.functional.call import call, dtype_of, optional
from opgraft.hosts.fx.internals import foreach_copy_, version_of
from opgraft.ir.fused.linear import LOW_SCALE, Layer, Router, RouterAttrs

_split_at = WeakTensorKeyDictionary()
"""For each high term, the state of the weight that it was made from."""


class SplitWeight(NamedTuple):
    """An fp32 weight (out, in), and two bf16 terms (in, out): it is about `high + low / 256`."""

    weight: Tensor
    high: Tensor
    low: Tensor


def split_weight(weight: Tensor) -> SplitWeight:
    """Pays for a router's split once, and again only after the weight has changed."""
    if dtype_of("weight", weight) != "fp32" or weight.ndim != 2:
        raise ValueError(f"weight must be an fp32 matrix, not {weight.dtype} {list(weight.shape)}")
    columns, largest = weight.detach().T.contiguous(), torch.finfo(torch.bfloat16).max
    # The high term stays finite, so an infinite weight is `high + inf`, and never `inf - inf`.
    high = columns.clamp(-largest, largest).bfloat16()
    _split_at[high] = _state(weight)
    return SplitWeight(weight, high, ((columns - high) / LOW_SCALE).bfloat16())


def _state(weight: Tensor) -> tuple[int, int] | None:
    """torch counts no writes to a tensor that was made in inference mode."""
    return None if weight.is_inference() else (weight.data_ptr(), version_of(weight))


def _up_to_date(split: SplitWeight) -> Tensor | SplitWeight:
    if (state := _state(split.weight)) is None:
        return split.weight
    fits = all(torch.is_tensor(t) and t.shape == split.weight.shape[::-1] for t in split[1:])
    if fits and _split_at.get(split.high) != state:
        with torch.inference_mode():
            foreach_copy_(split[1:], split_weight(split.weight)[1:])
        _split_at[split.high] = state
    return split


def router(
    x: Tensor, weight: Tensor | SplitWeight, bias: Tensor | None = None, *, approximate: bool = True
) -> Tensor:
    """`x.float() @ weight.float().T + bias` in fp32, for a bf16 or fp16 `x`.

    With many tokens on a GPU an fp32 weight is split into two terms, unless `approximate` is off.
    """
    dtype_of("x", x)
    weight = _up_to_date(weight) if isinstance(weight, SplitWeight) else weight
    split = isinstance(weight, SplitWeight)
    attrs = RouterAttrs((Layer("fp32", "out_in", bias is not None),), presplit=split)
    operands = {"x": x, "weight": weight[0] if split else weight} | optional({"bias": bias})
    if isinstance(weight, SplitWeight):
        operands |= {"weight.high": weight.high, "weight.low": weight.low}
    return call(Router, attrs, operands, approximate=approximate)[0]
