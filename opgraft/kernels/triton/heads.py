"""Loads an attention's operands: queries and keys normalised and rotated, and a mask as a bias."""

from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.ir.fused.decode_attention import ABSORBING, SEEN
from opgraft.kernels.triton.common import Rows, prefetch, round_as
from opgraft.kernels.triton.norms import inverse_root, weighted

NOTHING = tl.constexpr(float("-inf"))
_ABSORBING, _SEEN = map(tl.constexpr, (ABSORBING, SEEN))
_ROWS_AT_ONCE = tl.constexpr(32)
"""Of the heads that one norm spans."""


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
    """A query, a key or a value, with the operands of its norm and of its rotation."""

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
def places(view: View, at: Index, channel: tl.tensor, exist: tl.tensor) -> tl.tuple:
    """Pointers and their mask. Worked out before a wait, they cost no time after it."""
    rows = _rows_at(view, at)
    return rows.starts + channel.to(tl.int64) * rows.stride, rows.exist & exist


@triton.jit
def fetched(located: tl.tuple) -> tl.tuple:
    loaded = ()  # type: tl.tuple
    for at in tl.static_range(len(located)):
        loaded += (tl.load(located[at][0], located[at][1], 0.0),)
    return loaded


@triton.jit
def gather(view: View, at: Index, channel: tl.tensor, exist: tl.tensor) -> tl.tensor:
    return fetched((places(view, at, channel, exist),))[0]


@triton.jit
def scatter(view: View, at: Index, width: tl.constexpr, values: tl.tensor) -> None:
    channel = tl.arange(0, values.shape[1])[None, :]
    pointers, mask = places(view, at, channel, channel < width)
    tl.store(pointers, values, mask)


@triton.jit
def _pairs(channel: tl.tensor, part: tl.constexpr) -> tl.tuple:
    """For each channel of the result: whether it turns, its place, its pair and its member."""
    pairs: tl.constexpr = part.rope.pairs
    place = channel - part.rotated.start
    if part.rope.writes == "halves":
        member, pair = place // pairs, place % pairs
    else:
        member, pair = place % 2, place // 2
    return (place >= 0) & (place < 2 * pairs), place, pair, member


@triton.jit
def _with_scale(
    tensor: Projected, at: Index, channel: tl.tensor, exist: tl.tensor, part: tl.constexpr
) -> tl.tuple:
    """The values stand in for a weight that the norm lacks."""
    own = places(tensor.x, at, channel, exist)
    scales = own
    if part.norm is not None and part.norm.weight:
        # In the shape of the values, it is loaded in their layout.
        first = (at.head + tl.zeros_like(at.token)) * (part.width if part.heads > 1 else 0)
        offsets = (first[:, None] + channel).to(tl.int64) * tensor.scale.strides[3]
        scales = tensor.scale.start + offsets, own[1]
    return own, scales


@triton.jit
def located(tensor: Projected, at: Index, part: tl.constexpr) -> tl.tuple:
    """All that `prepared` takes, once it is `fetched`."""
    channel = tl.arange(0, part.padded)[None, :]
    exist = channel < part.width
    if part.rope is None:
        found = _with_scale(tensor, at, channel, exist, part)
    else:
        # Each channel of the result finds the two that it is made from.
        rope: tl.constexpr = part.rope
        start: tl.constexpr = part.rotated.start
        turns, place, pair, member = _pairs(channel, part)
        if rope.reads == "halves":
            own, other = pair + member * rope.pairs, pair + (1 - member) * rope.pairs
        else:
            own, other = 2 * pair + member, 2 * pair + 1 - member
        own = channel if rope.reads == rope.writes else tl.where(turns, start + own, channel)
        found = _with_scale(tensor, at, own, exist, part)
        found += _with_scale(tensor, at, start + other, turns, part)
        found += (places(tensor.cos, at, place if part.full_cos else pair, turns),)
        found += (places(tensor.sin, at, place if part.full_sin else pair, turns),)
    return found


@triton.jit
def prefetch_scale(found: tl.tuple, part: tl.constexpr) -> None:
    if part.norm is not None and part.norm.weight:
        prefetch(found[1][0])


@triton.jit
def _squares_of_heads(x: View, at: Index, part: tl.constexpr) -> tl.tensor:
    height: tl.constexpr = at.token.shape[0]
    count: tl.constexpr = max(_ROWS_AT_ONCE // height, 1)
    rows = _rows_at(x, Index(at.batch, tl.zeros((), tl.int32), at.token, at.exist))
    head, channel = tl.arange(0, count)[None, :, None], tl.arange(0, part.padded)[None, None, :]
    squares = tl.zeros((height, count, tl.constexpr(part.padded)), tl.float32)
    for first in range(0, part.heads, count):
        offsets = (first + head).to(tl.int64) * x.strides[1] + channel.to(tl.int64) * rows.stride
        exist = rows.exist[:, :, None] & (first + head < part.heads) & (channel < part.width)
        values = tl.load(rows.starts[:, :, None] + offsets, exist, 0.0).to(tl.float32)
        squares += values * values
    return tl.sum(tl.sum(squares, 1), 1, keep_dims=True)


@triton.jit
def _scaled(values: tl.tensor, scale: tl.tensor, roots: tl.tensor, norm: tl.constexpr) -> tl.tensor:
    values = values.to(tl.float32)
    if norm is not None:
        values *= roots
        if norm.weight:
            values = weighted(values, scale, norm)
        values = round_as(values, tl.constexpr(norm.dtype))
    return values


@triton.jit
def prepared(loaded: tl.tuple, tensor: Projected, at: Index, part: tl.constexpr) -> tl.tensor:
    """As fp32, padded with zeros."""
    norm: tl.constexpr = part.norm
    channel, roots = tl.arange(0, part.padded)[None, :], 1.0
    if norm is not None:
        if part.heads > 1:
            squares = _squares_of_heads(tensor.x, at, part)
        else:
            raw = loaded[0].to(tl.float32)
            squares = tl.sum(raw * raw, 1, keep_dims=True)
        count: tl.constexpr = part.heads * part.width
        roots = inverse_root(squares, tensor.epsilon.start, norm, count)
    values = _scaled(loaded[0], loaded[1], roots, norm)
    if part.rope is not None:
        turns, _place, _pair, member = _pairs(channel, part)
        partners = _scaled(loaded[2], loaded[3], roots, norm)
        signs = tl.where(member == 0, 1.0 * part.rope.signs[0], 1.0 * part.rope.signs[1])
        turned = values * loaded[4].to(tl.float32) + partners * (loaded[5].to(tl.float32) * signs)
        values = round_as(tl.where(turns, turned, values), tl.constexpr(part.rotated.dtype))
    return tl.where(channel < part.width, values, 0.0)


@triton.jit
def bias_of(values: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    fill: tl.constexpr = shape.attrs.fill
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
def mask_rows(
    batch: tl.tensor, group: tl.tensor, first: tl.tensor, tokens: tl.tensor, shape: tl.constexpr
) -> Index:
    """One block of the rows that a group's queries have in the mask."""
    row = first + tl.arange(0, shape.token_block)
    exist = row < shape.mask_heads * tokens
    return Index(batch, group * shape.sharing + row // tokens, row % tokens, exist)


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
    for row in range(0, shape.mask_heads * tokens, shape.token_block):
        at = mask_rows(batch, group, row, tokens, shape)
        sees = tl.zeros_like(at.token)
        for start in range(0, shape.scanned if shape.scans_once else length, shape.scanned):
            cached = start + tl.arange(0, shape.scanned)[None, :]
            values = gather(mask, at, cached, cached < length)
            lowest, highest, seen = scanned(values, at, cached, length, shape)
            first, end, sees = tl.minimum(first, lowest), tl.maximum(end, highest), sees | seen
        blind |= is_blind(at, sees)
    # To a query that sees no key, the hidden ones are as good as any.
    return tl.where(blind != 0, 0, first), tl.where(blind != 0, length, end)


@triton.jit
def is_blind(at: Index, sees: tl.tensor) -> tl.tensor:
    return tl.max((at.exist & (sees == 0)).to(tl.int32))


@triton.jit
def scanned(
    values: tl.tensor, at: Index, cached: tl.tensor, length: tl.tensor, shape: tl.constexpr
) -> tl.tuple:
    """The range of a block of the mask that is not hidden, and which rows see a key in it."""
    bias = bias_of(values, shape)
    counts = at.exist[:, None] & (cached < length) & ~(bias <= shape.hidden)
    firsts, ends = tl.where(counts, cached, length), tl.where(counts, cached + 1, 0)
    sees = (counts & (bias > _SEEN)).to(tl.int32)
    if cached.numel <= 32:  # Within a warp, each of these is one instruction.
        lowest, highest, seen = tl.min(firsts, 1), tl.max(ends, 1), tl.max(sees, 1)
    else:
        lowest, highest, seen = tl.reduce((firsts, ends, sees), 1, _widened)
    return tl.min(lowest), tl.max(highest), seen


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
