"""The sums of a tile of a 16-bit layer for few tokens, on NVIDIA's matrix units.

Weights and tokens go from memory straight into the instruction's registers. The warps of a
workgroup share out the input channels, so narrow tiles fill the device with no second launch.

In a step of 32 input channels, the thread (g, t) of a warp has the eight from 8 t on: for the token
g of each set of eight, and for the output channel g of each group of eight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.declarations.linear.triton import DenseMma
from opgraft.declarations.views import Matrix
from opgraft.kernels.triton.norms import Inputs, normed, statistics_of
from opgraft.kernels.triton.warps import (
    in_own_thread,
    load_run,
    mma,
    pair_of,
    stacked,
)
from opgraft.kernels.triton.weights import Placed

_RUN = tl.constexpr(8)
_STEP = tl.constexpr(DenseMma.step)
_MOST_HELD = tl.constexpr(8)
"""Steps of the activation that a norm loads at once."""


@dataclass(frozen=True)
class Shares:
    """How the threads share out a tile."""

    dtype: str
    width: int
    warps: int
    steps: int
    rounds: int
    ragged: bool
    """Whether the last round passes the end of the row."""
    tokens: int
    """Of one set."""
    sets: int
    groups: int
    input_runs: tuple[int, ...]
    """How many neighbours one load takes. An epsilon has 0: it is no part of a piece."""
    weight_runs: tuple[int, ...]
    along_k: tuple[bool, ...]
    """For each weight, whether its runs lie along the input channels."""


def shares_of(
    kernel: DenseMma, dtype: str, inputs: dict[str, Matrix], weights: Sequence[Placed]
) -> Shares:
    width, groups, tokens = inputs["x"].cols, kernel.tile[1] // 8, min(kernel.tile[0], 8)

    def run(count: int, length: int, stride: int, other: int) -> int:
        return count if stride == 1 and not (length % count or other % count) else 1

    def weight_run(placed: Placed) -> int:
        across, along = placed.strides[0]
        if across == 1:
            return run(min(groups, 8), placed.out_features, across, along)
        return run(8, width, along, across)

    def input_run(own: Matrix) -> int:
        return run(128 // own.bits, width, own.col_stride, own.row_stride)

    runs = [0 if name.endswith("epsilon") else input_run(own) for name, own in inputs.items()]
    return Shares(
        dtype, width, kernel.warps, kernel.steps, triton.cdiv(width, kernel.block_k),
        width % kernel.block_k != 0, tokens, kernel.tile[0] // tokens, groups, tuple(runs),
        tuple(map(weight_run, weights)), tuple(own.strides[0][0] != 1 for own in weights),
    )  # fmt: skip


class _Token(NamedTuple):
    """Each thread's, of one set."""

    tensors: tl.tuple
    strides: tl.tuple
    token: tl.tensor


@triton.jit
def _first_input(round: tl.tensor, step: tl.constexpr, shares: tl.constexpr) -> tl.tensor:
    thread = tl.arange(0, 32 * shares.warps)
    return ((round * shares.warps + thread // 32) * shares.steps + step) * _STEP + thread % 4 * _RUN


@triton.jit
def _weight_words(
    weight: tl.tensor, first: tl.tensor, k: tl.tensor, index: tl.constexpr, work: tl.constexpr
) -> tl.tuple:
    """Of one step: four for each group."""
    shares: tl.constexpr = work.shares
    outputs: tl.constexpr = work.placed[index].out_features
    across: tl.constexpr = work.placed[index].strides[0][0]
    along: tl.constexpr = work.placed[index].strides[0][1]
    run: tl.constexpr = shares.weight_runs[index]
    groups: tl.constexpr = shares.groups
    end: tl.constexpr = shares.width if shares.ragged else None
    g, words = tl.arange(0, 32 * shares.warps) // 4 % 8, ()
    if shares.along_k[index]:
        for group in tl.static_range(groups):
            row = weight + tl.minimum(first + 8 * group + g, outputs - 1).to(tl.int64) * across
            values = load_run(row, along, k, end, _RUN, run, True)
            for at in tl.static_range(0, _RUN, 2):
                words += (pair_of(values[at], values[at + 1]),)
    else:
        last: tl.constexpr = outputs if outputs % (8 * groups) else None
        rows = ()  # type: tl.tuple
        for at in tl.static_range(_RUN):
            row = weight + (k + at).to(tl.int64) * along
            exists = None if end is None else k + at < end
            rows += (load_run(row, across, first + g * groups, last, groups, run, True, exists),)
        for group in tl.static_range(groups):
            for at in tl.static_range(0, _RUN, 2):
                words += (pair_of(rows[at][group], rows[at + 1][group]),)
    return words


@triton.jit
def round_of_weights(
    weights: tl.tuple, first: tl.tensor, round: tl.tensor, index: tl.constexpr, work: tl.constexpr
) -> tl.tuple:
    """For each step, the words of the weight's groups, and then those of any up projection's."""
    shares: tl.constexpr = work.shares
    steps = ()  # type: tl.tuple
    for step in tl.static_range(tl.constexpr(shares.steps)):
        k = _first_input(round, step, shares)
        words = _weight_words(weights[index][0], first, k, index, work)
        if work.gated:
            words += _weight_words(weights[1][0], first, k, 1, work)
        steps += (words,)
    return steps


@triton.jit
def _pieces(source: _Token, round: tl.tensor, shares: tl.constexpr) -> tl.tuple:
    """One for each of the thread's input channels in a round."""
    end: tl.constexpr = shares.width if shares.ragged else None
    pieces = ()  # type: tl.tuple
    for step in tl.static_range(tl.constexpr(shares.steps)):
        k, runs = _first_input(round, step, shares), ()
        for at in tl.static_range(len(source.tensors)):
            strides, row = source.strides[at], source.tensors[at]
            if len(strides) > 1:
                row += source.token.to(tl.int64) * strides[0]
            if shares.input_runs[at]:
                stride = strides[len(strides) - 1]
                runs += (load_run(row, stride, k, end, _RUN, tl.constexpr(shares.input_runs[at])),)
            else:
                runs += (runs[0],)
        for channel in tl.static_range(_RUN):
            piece = ()  # type: tl.tuple
            for at in tl.static_range(len(runs)):
                piece += (runs[at][channel],)
            exists = tl.full((), 1, tl.int1) if end is None else k + channel < end
            pieces += (piece + (exists,),)  # noqa: RUF005 (Triton has no unpacking)
    return pieces


@triton.jit
def _by_token(sums: tl.tensor) -> tl.tensor:
    shape: tl.constexpr = (sums.numel // 32, 8, 4)
    totals = tl.sum(tl.sum(tl.reshape(sums, shape), 2, True), 0, True)
    return tl.reshape(tl.broadcast_to(totals, shape), sums.shape)


@triton.jit
def _round(
    totals: tl.tuple, words: tl.tuple, pieces: tl.tuple, statistics: tl.tuple, work: tl.constexpr
) -> tl.tuple:
    """`totals` has four for each group and each two sets. A lone set takes both places."""
    prologue: tl.constexpr = work.prologue
    dtype: tl.constexpr = work.shares.dtype
    sets: tl.constexpr = len(pieces)
    for step in tl.static_range(len(words)):
        for half in tl.static_range(2):
            x, added = (), ()  # type: tl.tuple, tl.tuple
            for set in tl.static_range(sets):
                own = ()  # type: tl.tuple
                for at in tl.static_range(_RUN * step + 4 * half, _RUN * step + 4 * half + 4):
                    own += (normed(pieces[set][at], statistics[set], prologue),)
                x += ((pair_of(own[0], own[1]), pair_of(own[2], own[3])),)
            for at in tl.static_range(2 * half, len(words[step]), 4):
                for set in tl.static_range(0, sets, 2):
                    added += mma(
                        x[set], x[min(set + 1, sets - 1)], (words[step][at], words[step][at + 1]),
                        totals[len(added) : len(added) + 4], dtype,
                    )  # fmt: skip
            totals = added
    return totals


@triton.jit
def _reduced(totals: tl.tuple, along_k: tl.constexpr, shares: tl.constexpr) -> tl.tensor:
    """[tokens, channels], from the sums of all warps for one weight."""
    tokens: tl.constexpr = shares.tokens
    is_first, kept = tl.arange(0, 32 * shares.warps) // 4 % 8 < tokens, ()
    for at in tl.static_range(len(totals)):
        if shares.sets > 1 or at % 4 < 2:
            # With fewer than eight tokens, the other threads repeat them.
            kept += (tl.where(is_first, totals[at] if at else in_own_thread(totals[0]), 0.0),)
    count: tl.constexpr = shares.warps * 8 // tokens
    sums = tl.sum(tl.reshape(stacked(kept), (count, 4 * tokens * len(kept))), 0)
    sums = tl.reshape(sums, (tokens, 4, shares.groups, shares.sets, 2))
    sums = tl.permute(sums, (3, 0, 2, 1, 4)) if along_k else tl.permute(sums, (3, 0, 1, 4, 2))
    return tl.reshape(sums, (shares.sets * tokens, 8 * shares.groups))


@triton.jit
def dense_sums(
    inputs: Inputs, weights: tl.tuple, early: tl.tuple, first_token: tl.tensor, tokens: tl.tensor,
    first_channel: tl.tensor, index: tl.constexpr, work: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Those of the weight, and of any up projection. `early` is the first round of their words."""
    shares: tl.constexpr = work.shares
    prologue: tl.constexpr = work.prologue
    rounds: tl.constexpr = shares.rounds
    sets: tl.constexpr = shares.sets
    norms: tl.constexpr = len(prologue.norms)
    g = tl.arange(0, 32 * shares.warps) // 4 % shares.tokens
    token, pieces, statistics, totals = (), (), (), ()
    for set in tl.static_range(sets):
        token += (tl.minimum(first_token + 8 * set + g, tokens - 1),)
        pieces += (_pieces(_Token(inputs.tensors, inputs.strides, token[set]), 0, shares),)
    for set in tl.static_range(sets):
        source, held = _Token(inputs.tensors, inputs.strides, token[set]), ()
        if norms and (rounds == 1 or rounds * shares.steps * sets <= _MOST_HELD):
            held = pieces[set]
            for round in tl.static_range(1, rounds):
                held += _pieces(source, round, shares)
        own = statistics_of(held, _pieces, _by_token, source, rounds, prologue, shares, norms)
        statistics += (own,)
    for _ in tl.static_range(len(early[0]) * max(sets // 2, 1)):
        totals += (tl.zeros((32 * shares.warps,), tl.float32),)
    if rounds == 1:
        totals = _round(totals, early, pieces, statistics, work)
    else:
        for round in range(rounds):
            words, current = early, pieces
            # Without this branch, ptxas would move each load down to its first use.
            if round + 1 < rounds:
                early, pieces = round_of_weights(weights, first_channel, round + 1, index, work), ()
                for set in tl.static_range(sets):
                    source = _Token(inputs.tensors, inputs.strides, token[set])
                    pieces += (_pieces(source, round + 1, shares),)
            totals = _round(totals, words, current, statistics, work)

    count: tl.constexpr = len(totals) // (1 + work.gated)
    sums = _reduced(totals[:count], tl.constexpr(shares.along_k[index]), shares)
    ups = _reduced(totals[count:], tl.constexpr(shares.along_k[-1]), shares) if work.gated else sums
    return sums, ups
