"""Reads an attention's mask as a bias, and finds the part of the cache that it leaves visible."""

import triton
import triton.language as tl

from opgraft.ir.fused.decode_attention import ABSORBING, SEEN
from opgraft.kernels.triton.heads import Index, View, gather

NOTHING = tl.constexpr(float("-inf"))
_ABSORBING, _SEEN = map(tl.constexpr, (ABSORBING, SEEN))


@triton.jit
def bias_at(
    mask: View, at: Index, cached: tl.tensor, exist: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    fill: tl.constexpr = shape.attrs.fill
    values = gather(mask, at, cached, exist)
    if fill is None:
        bias = values.to(tl.float32)
    else:
        filled = (values != 0) if fill.where else (values == 0)
        bias = tl.where(filled, NOTHING if fill.number is None else fill.number, 0.0)
    return bias


@triton.jit
def biased(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    return tl.where(bias <= _ABSORBING, bias, scores + bias)


@triton.jit
def visible(
    mask: View,
    batch: tl.tensor,
    group: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    shape: tl.constexpr,
) -> tl.tuple:
    """The range of the cache outside which the group's queries see nothing."""
    first, end, blind = length + tl.zeros((), tl.int32), 0, 0
    for row_start in range(0, shape.mask_heads * tokens, shape.token_block):
        row = row_start + tl.arange(0, shape.token_block)
        exist = row < shape.mask_heads * tokens
        at = Index(batch, group * shape.sharing + row // tokens, row % tokens, exist)
        sees = tl.zeros((row.numel,), tl.int32)
        # With no loop, the mask's loads go out together with the query's and the key's.
        for start in range(0, shape.scanned if shape.scans_once else length, shape.scanned):
            cached = start + tl.arange(0, shape.scanned)[None, :]
            bias = bias_at(mask, at, cached, cached < length, shape)
            counts = exist[:, None] & (cached < length) & ~(bias <= shape.hidden)
            lowest, highest, seen = tl.reduce(
                (
                    tl.where(counts, cached, length),
                    tl.where(counts, cached + 1, 0),
                    (counts & (bias > _SEEN)).to(tl.int32),
                ),
                1,
                _widened,
            )
            first, end = tl.minimum(first, tl.min(lowest)), tl.maximum(end, tl.max(highest))
            sees |= seen
        blind |= tl.max((exist & (sees == 0)).to(tl.int32))
    # To a query that sees no key, the hidden ones are as good as any.
    return tl.where(blind != 0, 0, first), tl.where(blind != 0, length, end)


@triton.jit
def _widened(
    first: tl.tensor,
    end: tl.tensor,
    seen: tl.tensor,
    other_first: tl.tensor,
    other_end: tl.tensor,
    other_seen: tl.tensor,
) -> tl.tuple:
    return tl.minimum(first, other_first), tl.maximum(end, other_end), seen | other_seen
