"""Picks a token for each row of logits in two launches, with no sort.

The first scores all tokens, and keeps the highest score of each group of them. The second has a
workgroup for each row. From those maxima it knows which few groups can hold a token that top-k or
top-p keeps, and among them it finds each cut-off by bisection.
"""

from typing import Any

import triton
import triton.language as tl

_GROUP, _SCORED, _BLOCK = tl.constexpr(32), tl.constexpr(32), tl.constexpr(4096)
"""The tokens in a group, the groups that a workgroup scores, and the scores read at once."""
_INF = tl.constexpr(float("inf"))


def _groups(vocabulary: int) -> int:
    return int(triton.cdiv(vocabulary, _GROUP.value * _SCORED.value) * _SCORED.value)


def scratch_size(vocabulary: int) -> int:
    """For each group of a row: its scores, its maximum, and a place in the list of candidates."""
    return _groups(vocabulary) * int(_GROUP.value + 2)


def score_rows(logits: Any, seen: Any, allowed_from: Any, scratch: Any, *values: float) -> None:
    rows, vocabulary = logits.shape
    grid = rows, _groups(vocabulary) // _SCORED.value
    score[grid](logits, seen, allowed_from, scratch, *values, vocabulary, _groups(vocabulary))


def pick_tokens(scratch: Any, uniform: Any, seen: Any, tokens: Any, *values: float) -> None:
    rows, vocabulary = seen.shape
    sizes = vocabulary, _groups(vocabulary)
    pick[(rows,)](scratch, uniform, seen, tokens, *values, *sizes, num_warps=8)


@triton.jit(do_not_specialize=["length"])
def score(
    logits: tl.tensor,
    seen: tl.tensor,
    allowed_from: tl.tensor,
    scratch: tl.tensor,
    length: tl.tensor,
    penalty: tl.tensor,
    temperature: tl.tensor,
    vocabulary: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * _SCORED + tl.arange(0, _SCORED)
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    exist = token < vocabulary
    scores = tl.load(logits + row * vocabulary + token, exist, 0).to(tl.float32)
    penalised = tl.where(scores < 0, scores * penalty, tl.div_rn(scores, penalty))
    scores = tl.where(tl.load(seen + row * vocabulary + token, exist, 0), penalised, scores)
    allowed = exist & (tl.load(allowed_from + token, exist, 0) <= length)
    scores = tl.where(allowed, tl.div_rn(scores, temperature), -_INF)
    scores = tl.where(scores == scores, scores, _INF)  # torch's argmax picks a NaN too.
    scratch += row * groups * (_GROUP + 2)
    tl.store(scratch + token, scores)
    tl.store(scratch + groups * _GROUP + group, tl.max(scores, 1))


@triton.jit
def _candidates(
    scores: tl.tensor, listed: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tl.tuple:
    """A block of the `count` tokens in the listed groups, and their scores."""
    index = start + tl.arange(0, _BLOCK)
    token = tl.load(listed + index // _GROUP, index < count, 0) * _GROUP + index % _GROUP
    return token, tl.load(scores + token, index < count, -_INF)


@triton.jit
def _list(listed: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Lists the chosen groups in order, and returns the number of tokens in them."""
    ones = chosen.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, chosen.numel), chosen)
    tl.debug_barrier()
    return tl.sum(ones) * _GROUP


@triton.jit
def _weights(values: tl.tensor, top: tl.tensor, by_mass: tl.constexpr) -> tl.tensor:
    return tl.exp(values - top) if by_mass else tl.full(values.shape, 1.0, tl.float32)


@triton.jit
def _split_at(
    floor: tl.tensor, first: tl.tuple, rest: tl.tuple, top: tl.tensor, by_mass: tl.constexpr
) -> tl.tuple:
    """The count or mass of the scores from `floor` up, and the nearest on each side, by lane.

    The first block's scores and weights are in registers.
    """
    sums = tl.where(first[0] >= floor, first[1], 0.0)
    over = tl.where(first[0] >= floor, first[0], _INF)
    under = tl.where(first[0] >= floor, -_INF, first[0])
    if rest is not None:
        for start in range(_BLOCK, rest[2], _BLOCK):
            values = _candidates(rest[0], rest[1], start, rest[2])[1]
            sums += tl.where(values >= floor, _weights(values, top, by_mass), 0.0)
            over = tl.where(values >= floor, tl.minimum(over, values), over)
            under = tl.where(values >= floor, under, tl.maximum(under, values))
    return tl.sum(sums), over, under


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    return _flipped(value.to(tl.int32, bitcast=True))


@triton.jit
def _cut_off(
    need: tl.tensor,
    lowest: tl.tensor,
    top: tl.tensor,
    values: tl.tensor,
    rest: tl.tuple,
    by_mass: tl.constexpr,
) -> tl.tensor:
    """The highest score from `lowest` up that, with those above it, has a count or mass of `need`.

    Each end of the interval moves on to a score that exists, so 16-bit logits take few rounds.
    """
    first, low, high = (values, _weights(values, top, by_mass)), _key(lowest), _key(top)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        floor = _flipped(middle).to(tl.float32, bitcast=True)
        total, over, under = _split_at(floor, first, rest, top, by_mass)
        if total >= need:
            low = tl.maximum(middle, _key(tl.min(over)))
        else:
            high = tl.minimum(middle - 1, _key(tl.max(under)))
    return _flipped(low).to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    scores: tl.tensor,
    listed: tl.tensor,
    maxima: tl.tensor,
    exist: tl.tensor,
    uniform: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    vocabulary: tl.constexpr,
) -> tl.tensor:
    top = tl.max(maxima)
    floor, need = tl.full((), -_INF, tl.float32), tl.full((), _INF, tl.float32)
    if top_k < vocabulary:
        floor = _cut_off(top_k, floor, top, maxima, None, False)
    count = _list(listed, exist & (maxima >= floor))
    values = _candidates(scores, listed, 0, count)[1]
    if top_k < vocabulary:
        floor = _cut_off(top_k, floor, top, values, (scores, listed, count), False)
    if top_p < 1:
        first = values, tl.exp(values - top)
        need = top_p * _split_at(floor, first, (scores, listed, count), top, True)[0]
        if count > _BLOCK:  # The margin is for sums in another order.
            floor = _cut_off(need * 1.001, floor, top, maxima, None, True)
            count = _list(listed, exist & (maxima >= floor))
            values = _candidates(scores, listed, 0, count)[1]
        floor = _cut_off(need, floor, top, values, (scores, listed, count), True)

    above, total, tied = 0.0, 0.0, 0
    for start in range(0, count, _BLOCK):
        block = _candidates(scores, listed, start, count)[1]
        weights = tl.where(block > floor, tl.exp(block - top), 0.0)
        above += tl.sum(weights)
        total += tl.sum(tl.where(weights >= min_p, weights, 0.0))
        tied += tl.sum((block == floor).to(tl.int32))
    # Of the tokens that tie at the edge of top-p, transformers keeps the last.
    edge = tl.exp(floor - top)
    kept = tl.minimum(tl.maximum(tl.ceil((need - above) / tl.maximum(edge, 1e-30)), 1.0), tied)
    target = uniform * (total + tl.where(edge >= min_p, kept * edge, 0.0))

    token, before, to_drop = -1, 0.0, tied - kept.to(tl.int32)
    for start in range(0, count, _BLOCK):
        tokens, block = _candidates(scores, listed, start, count)
        ties, weights = (block == floor).to(tl.int32), tl.exp(block - top)
        is_kept = (block > floor) | ((ties != 0) & (tl.cumsum(ties, 0) > to_drop))
        weights = tl.where(is_kept & (weights >= min_p), weights, 0.0)
        # Rounding cannot push the first that is kept out of reach.
        starts = before + tl.cumsum(weights, 0) - weights
        is_reached = (weights > 0) & (starts <= target)
        token = tl.maximum(token, tl.max(tl.where(is_reached, tokens, -1)))
        before, to_drop = before + tl.sum(weights), to_drop - tl.sum(ties)
    return token


@triton.jit(do_not_specialize=["samples", "top_k"])
def pick(
    scratch: tl.tensor,
    uniform: tl.tensor,
    seen: tl.tensor,
    tokens: tl.tensor,
    samples: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    vocabulary: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores = scratch + row * groups * (_GROUP + 2)
    listed = (scores + groups * (_GROUP + 1)).to(tl.pointer_type(tl.int32))
    group = tl.arange(0, triton.next_power_of_2(groups))
    maxima = tl.load(scores + groups * _GROUP + group, group < groups, -_INF)
    top, token = tl.max(maxima), -1
    if samples == 0:
        members = tl.min(tl.where(maxima == top, group, groups)) * _GROUP + tl.arange(0, _GROUP)
        token = tl.min(tl.where(tl.load(scores + members) == top, members, vocabulary))
    elif tl.abs(top) < _INF:
        number = tl.load(uniform + row)
        token = _draw(
            scores, listed, maxima, group < groups, number, top_k, top_p, min_p, vocabulary
        )
    tl.store(tokens + row, token)
    tl.store(seen + row * vocabulary + token, True, token >= 0)
