"""Picks a token for each row of logits in two launches, with no sort.

The first scores all tokens, and keeps the highest score of each group of them. The second has a
workgroup for each row. From those maxima it knows which few groups can hold a token that top-k or
top-p keeps, and among them it finds each cut-off by bisecting the bits of a float.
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
def _sum_from(
    floor: tl.tensor, first: tl.tuple, rest: tl.tuple, top: tl.tensor, by_mass: tl.constexpr
) -> tl.tensor:
    """The count or the mass of the scores from `floor` up. The first block is in registers."""
    total = tl.sum(tl.where(first[0] >= floor, first[1], 0.0))
    if rest[2] > _BLOCK:
        sums = tl.zeros((_BLOCK,), tl.float32)
        for start in range(_BLOCK, rest[2], _BLOCK):
            values = _candidates(rest[0], rest[1], start, rest[2])[1]
            sums += tl.where(values >= floor, _weights(values, top, by_mass), 0.0)
        total += tl.sum(sums)
    return total


@triton.jit
def _as_float(key: tl.tensor) -> tl.tensor:
    """Floats are in the order of these unsigned keys. Those below -inf's are NaNs."""
    bits = tl.where((key >> 31) != 0, key & 0x7FFFFFFF, key ^ 0xFFFFFFFF)
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _cut_off(
    need: tl.tensor,
    values: tl.tensor,
    rest: tl.tuple,
    top: tl.tensor,
    by_mass: tl.constexpr,
    bits: tl.constexpr,
) -> tl.tensor:
    """The highest floor of so many leading bits that leaves a count or a mass of `need`."""
    first = values, _weights(values, top, by_mass)
    key, bit = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
    for _ in range(bits):
        floor = _as_float(key | bit)
        is_enough = (_sum_from(floor, first, rest, top, by_mass) >= need) & (floor <= top)
        key, bit = tl.where(is_enough, key | bit, key), bit >> 1
    floor = _as_float(key)
    return tl.where(floor == floor, floor, -_INF)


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
    top, no_rest = tl.max(maxima), (scores, listed, tl.zeros((), tl.int32))
    floor, need = tl.full((), -_INF, tl.float32), tl.full((), _INF, tl.float32)
    if top_k < vocabulary:
        floor = _cut_off(top_k, maxima, no_rest, top, False, 18)
    count = _list(listed, exist & (maxima >= floor))
    values = _candidates(scores, listed, 0, count)[1]
    if top_k < vocabulary:
        floor = _cut_off(top_k, values, (scores, listed, count), top, False, 32)
    if top_p < 1:
        first = values, tl.exp(values - top)
        need = top_p * _sum_from(floor, first, (scores, listed, count), top, True)
        if count > _BLOCK:  # The margin is for sums in another order.
            lowest = tl.maximum(floor, _cut_off(need * 1.001, maxima, no_rest, top, True, 18))
            count = _list(listed, exist & (maxima >= lowest))
            values = _candidates(scores, listed, 0, count)[1]
        floor = tl.maximum(floor, _cut_off(need, values, (scores, listed, count), top, True, 32))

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
