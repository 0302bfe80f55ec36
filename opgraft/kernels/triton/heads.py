"""Loads rows of tensors with heads. A query or a key is normalised and rotated on the way."""

from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.kernels.triton.common import Rows, round_as
from opgraft.kernels.triton.rms_norm import inverse_root, weighted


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
