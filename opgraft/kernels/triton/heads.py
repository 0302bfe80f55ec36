"""Loads an attention's operands: queries and keys normalised and rotated, and a mask as a bias."""

from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.ir.fused.decode_attention import ABSORBING, SEEN
from opgraft.kernels.triton.common import Rows, round_as
from opgraft.kernels.triton.rms_norm import inverse_root, weighted

NOTHING = tl.constexpr(float("-inf"))
_ABSORBING, _SEEN = map(tl.constexpr, (ABSORBING, SEEN))


class View(NamedTuple):
    """A tensor of [batch, heads, tokens, channels]."""

    start: tl.tensor
    strides: tl.tuple


class Index(NamedTuple):
    """Some rows of such tensors."""

    batch: tl.tensor
    head: tl.tensor
    token: tl.tensor
    exist: tl.tensor


class Projected(NamedTuple):
    """A query or a key, with the operands of its norm and of its rotation."""

    x: View
    scale: View
    epsilon: View
    cos: View
    sin: View


@triton.jit
def projected(tensors: tl.tuple, strides: tl.tuple) -> Projected:
    return Projected(
        View(tensors[0], strides[0]),
        View(tensors[1], strides[1]),
        View(tensors[2], strides[2]),
        View(tensors[3], strides[3]),
        View(tensors[4], strides[4]),
    )


@triton.jit
def _rows_at(view: View, at: Index) -> Rows:
    offsets = at.batch.to(tl.int64) * view.strides[0] + at.head.to(tl.int64) * view.strides[1]
    starts = view.start + offsets + at.token.to(tl.int64) * view.strides[2]
    return Rows(starts[:, None], at.exist[:, None], view.strides[3])


@triton.jit
def gather(view: View, at: Index, channel: tl.tensor, exist: tl.tensor) -> tl.tensor:
    rows = _rows_at(view, at)
    return tl.load(rows.starts + channel.to(tl.int64) * rows.stride, rows.exist & exist, 0.0)


@triton.jit
def scatter(view: View, at: Index, width: tl.constexpr, values: tl.tensor) -> None:
    rows, channel = _rows_at(view, at), tl.arange(0, values.shape[1])[None, :]
    places = rows.starts + channel.to(tl.int64) * rows.stride
    tl.store(places, values, rows.exist & (channel < width))


@triton.jit
def _scaled(
    tensor: Projected,
    at: Index,
    channel: tl.tensor,
    exist: tl.tensor,
    roots: tl.tensor,
    norm: tl.constexpr,
) -> tl.tensor:
    values = gather(tensor.x, at, channel, exist).to(tl.float32)
    if norm is not None:
        values *= roots
        if norm.weight:
            offsets = channel.to(tl.int64) * tensor.scale.strides[3]
            values = weighted(values, tl.load(tensor.scale.start + offsets, exist, 0.0), norm)
        values = round_as(values, tl.constexpr(norm.dtype))
    return values


@triton.jit
def prepared(tensor: Projected, at: Index, shape: tl.constexpr, which: tl.constexpr) -> tl.tensor:
    """As fp32, padded with zeros. `which` is 0 for the query and 1 for the key."""
    norm: tl.constexpr = shape.norms[which]
    rope: tl.constexpr = shape.attrs.rope
    width: tl.constexpr = shape.width
    channel = tl.arange(0, shape.padded_width)[None, :]
    exist, roots = channel < width, 1.0
    if norm is not None:
        raw = gather(tensor.x, at, channel, exist).to(tl.float32)
        squares = tl.sum(raw * raw, 1, keep_dims=True)
        roots = inverse_root(squares, tensor.epsilon.start, norm, width)
    if rope is None:
        values = _scaled(tensor, at, channel, exist, roots, norm)
    else:
        # Each channel of the result finds the two that it is made from.
        pairs: tl.constexpr = rope.pairs
        start: tl.constexpr = rope.tensors[which].start
        place = channel - start
        turns = (place >= 0) & (place < 2 * pairs)
        if rope.writes == "halves":
            member, pair = place // pairs, place % pairs
        else:
            member, pair = place % 2, place // 2
        if rope.reads == "halves":
            own, other = pair + member * pairs, pair + (1 - member) * pairs
        else:
            own, other = 2 * pair + member, 2 * pair + 1 - member
        own = channel if rope.reads == rope.writes else tl.where(turns, start + own, channel)
        values = _scaled(tensor, at, own, exist, roots, norm)
        partners = _scaled(tensor, at, start + other, turns, roots, norm)
        cosines = gather(tensor.cos, at, place if shape.full_cos else pair, turns).to(tl.float32)
        sines = gather(tensor.sin, at, place if shape.full_sin else pair, turns).to(tl.float32)
        sines *= tl.where(member == 0, rope.signs[0], rope.signs[1])
        values = tl.where(turns, values * cosines + partners * sines, values)
        values = round_as(values, tl.constexpr(rope.tensors[which].dtype))
    return tl.where(exist, values, 0.0)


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
        # Outside the loop, the mask's first loads go out together with the query's and the key's.
        first, end, sees = _scan(mask, at, 0, first, end, length, shape)
        if not shape.scans_once:
            for start in range(shape.scanned, length, shape.scanned):
                first, end, seen = _scan(mask, at, start, first, end, length, shape)
                sees |= seen
        blind |= tl.max((exist & (sees == 0)).to(tl.int32))
    # To a query that sees no key, the hidden ones are as good as any.
    return tl.where(blind != 0, 0, first), tl.where(blind != 0, length, end)


@triton.jit
def _scan(
    mask: View,
    at: Index,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    shape: tl.constexpr,
) -> tl.tuple:
    """Widens the range by one block of the mask, and says which rows see a key in it."""
    cached = start + tl.arange(0, shape.scanned)[None, :]
    bias = bias_at(mask, at, cached, cached < length, shape)
    counts = at.exist[:, None] & (cached < length) & ~(bias <= shape.hidden)
    lowest, highest, seen = tl.reduce(
        (
            tl.where(counts, cached, length),
            tl.where(counts, cached + 1, 0),
            (counts & (bias > _SEEN)).to(tl.int32),
        ),
        1,
        _widened,
    )
    return tl.minimum(first, tl.min(lowest)), tl.maximum(end, tl.max(highest)), seen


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
