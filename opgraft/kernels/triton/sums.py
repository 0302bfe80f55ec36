"""The sums of a tile of a linear layer, or of a gate and an up projection at once."""

from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.kernels.triton.common import Rows, dot, load, narrow_as, with_new_axes
from opgraft.kernels.triton.rms_norm import inverse_root, weighted
from opgraft.kernels.triton.weights import WeightRows, load_weight


class Stored(NamedTuple):
    """What a tile reads beside the activation. The weight stands in for what is absent."""

    weight: WeightRows
    up: WeightRows
    scale: Rows


@triton.jit
def squares_of(x: Rows, width: tl.constexpr, chunk: tl.constexpr) -> tl.tensor:
    tokens = with_new_axes(x, 1)
    squares = tl.zeros((x.starts.numel, chunk), tl.float32)
    for start in range(0, width, chunk):
        values = load(tokens, start + tl.arange(0, chunk)[None, :], width, "").to(tl.float32)
        squares += values * values
    return tl.sum(squares, 1)


@triton.jit
def _step_channels(work: tl.constexpr) -> tl.tensor:
    block_k: tl.constexpr = work.block_k
    if work.use_matrix_units:
        k = tl.arange(0, block_k)[None, :]
    else:
        fold: tl.constexpr = work.fold
        k = (tl.arange(0, block_k // fold)[:, None] * fold + tl.arange(0, fold))[None, None, :, :]
    return k


@triton.jit
def _load_stored(stored: Stored, index: tl.constexpr, k: tl.tensor, work: tl.constexpr) -> tl.tuple:
    """Both sides are loaded at the product's rank.

    Axes that were added after the load would send them through shared memory, into another layout.
    """
    end: tl.constexpr = work.in_features
    axes: tl.constexpr = (1,) if work.use_matrix_units else (0, 2, 3)
    placed: tl.constexpr = work.placed[index]
    up: tl.constexpr = work.placed[-1]
    w = load_weight(stored.weight, placed, axes, k, end)
    u = load_weight(stored.up, up, axes, k, end) if work.gated else w
    s = load(stored.scale, k, end, "") if work.norm is not None and work.norm.weight else w
    return w, u, s


@triton.jit
def first_step(
    stored: Stored, index: tl.constexpr, begin: tl.tensor, work: tl.constexpr
) -> tl.tuple:
    """What `sums_of` takes as `early`. It reads no activation, so it need not wait for one."""
    k = (0 if work.split_k == 1 else begin) + _step_channels(work)
    return _load_stored(stored, index, k, work) if work.early_load else (k,)


@triton.jit
def _step(
    sums: tl.tensor,
    ups: tl.tensor,
    stored: tl.tuple,
    values: tl.tensor,
    roots: tl.tensor,
    work: tl.constexpr,
) -> tl.tuple:
    """Off the matrix units it adds up `fold` neighbouring products, which saves registers."""
    norm: tl.constexpr = work.norm
    if norm is not None:
        normed = values.to(tl.float32) * roots
        if norm.weight:
            normed = weighted(normed, stored[2], norm)
        values = narrow_as(normed, tl.constexpr(norm.dtype))
    if work.use_matrix_units:
        sums = dot(stored[0], values.T, sums)
        if work.gated:
            ups = dot(stored[1], values.T, ups)
    else:
        sums += tl.sum(stored[0].to(tl.float32) * values.to(tl.float32), 3)
        if work.gated:
            ups += tl.sum(stored[1].to(tl.float32) * values.to(tl.float32), 3)
    return sums, ups


@triton.jit
def sums_of(
    x: Rows,
    stored: Stored,
    index: tl.constexpr,
    early: tl.tuple,
    epsilon: tl.tensor,
    begin: tl.tensor,
    work: tl.constexpr,
) -> tl.tuple:
    """Over one slice of the input channels."""
    block_k: tl.constexpr = work.block_k
    end: tl.constexpr = work.in_features
    norm: tl.constexpr = work.norm
    channels: tl.constexpr = stored.weight.exist.numel
    if work.use_matrix_units:
        sums = tl.zeros((channels, x.starts.numel), tl.float32)
    else:
        sums = tl.zeros((x.starts.numel, channels, block_k // work.fold), tl.float32)
    token_axes: tl.constexpr = (1,) if work.use_matrix_units else (1, 2, 3)
    ups, tokens, step = sums, with_new_axes(x, token_axes), _step_channels(work)
    if work.split_k == 1:
        begin, stop = 0, end
    else:
        stop = tl.minimum(begin + work.length, end)

    if work.early_load:
        values = load(tokens, begin + step, end, "")
    roots = 1.0
    if norm is not None:
        if work.early_load and block_k >= end and not work.use_matrix_units:
            wide = values.to(tl.float32)
            roots = inverse_root(tl.sum(tl.sum(wide * wide, 3, True), 2, True), epsilon, norm, end)
        else:
            roots = inverse_root(squares_of(x, end, tl.constexpr(work.chunk)), epsilon, norm, end)
            roots = roots[:, None] if work.use_matrix_units else roots[:, None, None, None]
    if work.early_load:
        sums, ups = _step(sums, ups, early, values, roots, work)
        begin += block_k
    if work.length > block_k or not work.early_load:
        for start in range(begin, stop, block_k):
            later = _load_stored(stored, index, start + step, work)
            sums, ups = _step(sums, ups, later, load(tokens, start + step, end, ""), roots, work)
    if work.use_matrix_units:
        sums, ups = sums.T, ups.T
    else:
        sums, ups = tl.sum(sums, 2), tl.sum(ups, 2)
    return sums, ups
