"""The sums of a tile of a linear layer, or of a gate and an up projection at once."""

from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.kernels.triton.common import dot, folded
from opgraft.kernels.triton.norms import Inputs, Source, normed, piece_at, row_statistics
from opgraft.kernels.triton.weights import WeightRows, load_weight, weight_rows


class Stored(NamedTuple):
    """The weight stands in for an absent up projection."""

    weight: WeightRows
    up: WeightRows


@triton.jit
def stored_for(
    weights: tl.tuple, index: tl.constexpr, channel: tl.tensor, work: tl.constexpr
) -> Stored:
    placed: tl.constexpr = work.placed[index]
    up: tl.constexpr = work.placed[-1]
    rows = weight_rows(weights[index], placed, channel)
    return Stored(rows, weight_rows(weights[1], up, channel) if work.gated else rows)


@triton.jit
def _step_channels(work: tl.constexpr) -> tl.tensor:
    k = tl.arange(0, work.block_k)[None, :]
    return k if work.use_matrix_units else k[None, :, :]


@triton.jit
def _early_channels(step: tl.constexpr, work: tl.constexpr) -> tl.tensor:
    """In a shorter step each thread takes fewer, which saves it registers and work on padding."""
    if step + 1 < work.early_steps or work.last_k == work.block_k:
        k = step * work.block_k + _step_channels(work)
    else:
        k = step * work.block_k + tl.arange(0, work.last_k)[None, None, :]
        k = tl.max_contiguous(k, (1, 1, tl.constexpr(work.last_k // work.prologue.row_sums)))
    return k


@triton.jit
def _load_stored(stored: Stored, index: tl.constexpr, k: tl.tensor, work: tl.constexpr) -> tl.tuple:
    """Both sides are loaded at the product's rank.

    Axes that were added after the load would send them through shared memory, into another layout.
    """
    end: tl.constexpr = work.prologue.width
    axes: tl.constexpr = (1,) if work.use_matrix_units else (0, 2)
    placed: tl.constexpr = work.placed[index]
    up: tl.constexpr = work.placed[-1]
    w = load_weight(stored.weight, placed, axes, k, end)
    return w, load_weight(stored.up, up, axes, k, end) if work.gated else w


@triton.jit
def first_steps(stored: Stored, index: tl.constexpr, work: tl.constexpr) -> tl.tuple:
    """What `sums_of` takes as `early`. It reads no activation, so it need not wait for one."""
    early = ()  # type: tl.tuple
    for step in tl.static_range(tl.constexpr(work.early_steps)):
        early += (_load_stored(stored, index, _early_channels(step, work), work),)
    return early


@triton.jit
def _added(sums: tl.tensor, weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Neighbouring products may share a sum, which saves registers."""
    return sums + folded(weights.to(tl.float32) * values.to(tl.float32), sums.shape[2])


@triton.jit
def _step(
    sums: tl.tensor, ups: tl.tensor, stored: tl.tuple, values: tl.tensor, work: tl.constexpr
) -> tl.tuple:
    if work.use_matrix_units:
        sums = dot(stored[0], values.T, sums)
        if work.gated:
            ups = dot(stored[1], values.T, ups)
    else:
        sums = _added(sums, stored[0], values)
        if work.gated:
            ups = _added(ups, stored[1], values)
    return sums, ups


@triton.jit
def statistics_by_chunks(
    inputs: Inputs, token: tl.tensor, exist: tl.tensor, work: tl.constexpr
) -> tl.tuple:
    """Each is [tokens, 1], or a scalar for one token."""
    prologue: tl.constexpr = work.prologue
    k = tl.arange(0, work.chunk)[None, :]
    source = Source(inputs.tensors, inputs.strides, token[:, None], exist[:, None], k)
    return row_statistics((), source, prologue, len(prologue.norms))


@triton.jit
def sums_of(
    inputs: Inputs, token: tl.tensor, exist: tl.tensor, stored: Stored, index: tl.constexpr,
    early: tl.tuple, begin: tl.tensor, work: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Over one slice of the input channels."""
    block_k: tl.constexpr = work.block_k
    prologue: tl.constexpr = work.prologue
    end: tl.constexpr = prologue.width
    channels: tl.constexpr = stored.weight.exist.numel
    if work.use_matrix_units:
        sums = tl.zeros((channels, token.numel), tl.float32)
    else:
        sums = tl.zeros((token.numel, channels, block_k // work.fold), tl.float32)
    axes: tl.constexpr = (1,) if work.use_matrix_units else (1, 2)
    ups, step = sums, _step_channels(work)
    source = Source(
        inputs.tensors, inputs.strides, tl.expand_dims(token, axes), tl.expand_dims(exist, axes),
        step,
    )  # fmt: skip
    if work.split_k == 1:
        begin, stop = len(early) * block_k, end
    else:
        stop = tl.minimum(begin + work.length, end)

    held, statistics = (), ()  # type: tl.tuple, tl.tuple
    for at in tl.static_range(len(early)):
        k = _early_channels(at, work)
        own = Source(inputs.tensors, inputs.strides, source.token, source.exist, k)
        held += (piece_at(own, 0, end),)
    if len(early) * block_k >= end:
        statistics = row_statistics(held, source, prologue, len(prologue.norms))
    elif len(prologue.norms):
        fits: tl.constexpr = work.use_matrix_units or token.numel == 1
        columns = statistics_by_chunks(inputs, token, exist, work)
        for at in tl.static_range(len(columns)):
            statistics += (columns[at] if fits else columns[at][:, :, None],)
    for at in tl.static_range(len(early)):
        sums, ups = _step(sums, ups, early[at], normed(held[at], statistics, prologue), work)
    if len(early) * block_k < end:
        for start in range(begin, stop, block_k):
            later = _load_stored(stored, index, start + step, work)
            values = normed(piece_at(source, start, end), statistics, prologue)
            sums, ups = _step(sums, ups, later, values, work)
    if work.use_matrix_units:
        sums, ups = sums.T, ups.T
    else:
        sums, ups = tl.sum(sums, 2), tl.sum(ups, 2)
    return sums, ups
