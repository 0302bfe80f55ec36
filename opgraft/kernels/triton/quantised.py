"""The sums of a tile of a quantised layer on the matrix units, from codes decoded in registers.

A warp takes a round of a few steps at a time, and scales each step's sums afterwards. With few
tokens the instruction's eight columns hold several steps, which share out the work of loading and
normalising the activation.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from opgraft.kernels.triton.codes import Plan, base_of, decoded, load_codes, table_of
from opgraft.kernels.triton.common import narrow_as
from opgraft.kernels.triton.norms import Inputs, normed
from opgraft.kernels.triton.sums import statistics_by_chunks
from opgraft.kernels.triton.terms import evaluate
from opgraft.kernels.triton.warps import (
    half_of,
    in_own_thread,
    load_one,
    load_words,
    mma,
    pair_of,
    stacked,
    transposed_in_fours,
)


@triton.constexpr_function
def _sorted_cols(plan: Plan, at: int) -> int:
    return at // 8 * 32 + at % 8 if plan.transposed else sorted(plan.fragments.cols)[at]


@triton.constexpr_function
def _rank(plan: Plan, at: int) -> int:
    """The place of the thread's column `at` among those that it has loaded."""
    return sorted(plan.fragments.cols).index(plan.fragments.cols[at])


@triton.jit
def _raw(
    starts: tl.tensor, stride: tl.tensor, col: tl.tensor, run: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """A thread's columns of a row, in rising order. Runs stay in words until they are used."""
    loaded = ()
    for at in tl.static_range(0, len(plan.fragments.cols), run):
        if run == 1:
            loaded += (load_one(starts + (col + _sorted_cols(plan, at)).to(tl.int64) * stride),)
        else:
            loaded += load_words(starts + col + _sorted_cols(plan, at), 2 * run)
    return loaded


@triton.jit
def _value(loaded: tl.tensor, at: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """It is a float already, or a word that holds the one with this place in its run."""
    if loaded.dtype == tl.int32:
        loaded = (loaded >> 16 * at).to(tl.int16).to(dtype, bitcast=True)
    return loaded


@triton.jit
def _swapped(values: tl.tuple, plan: tl.constexpr) -> tl.tuple:
    dtype: tl.constexpr = plan.dtype
    swapped = ()
    for first in tl.static_range(0, len(values), 8):
        words = ()
        for at in tl.static_range(first, first + 8, 2):
            words += (pair_of(values[at], values[at + 1]),)
        words = transposed_in_fours(words)
        for at in tl.static_range(8):
            swapped += (half_of(words[at // 2], at % 2, dtype),)
    return swapped


@triton.jit
def _activation(
    loaded: tl.tuple, set: tl.constexpr, statistics: tl.tuple, tensors: tl.tuple,
    prologue: tl.constexpr, plan: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The registers of one set, in the order of the codes'. The pointers give the types."""
    values, registers = (), ()
    for at in tl.static_range(len(plan.fragments.cols)):
        piece = ()
        for input in tl.static_range(len(tensors)):
            word = loaded[input][min(set, len(loaded[input]) - 1)][at // min(plan.runs[input], 2)]
            piece += (_value(word, at % 2, tensors[input].dtype.element_ty),)
        piece += (tl.full((), 1, tl.int1),)
        values += (normed(piece, statistics, prologue),)
    if plan.transposed:
        values = _swapped(values, plan)
    # Both terms of a split value meet the same channel.
    each: tl.constexpr = 1 if plan.decoding == "split_table" else 2
    for at in tl.static_range(0, len(values), each):
        registers += (pair_of(values[_rank(plan, at)], values[_rank(plan, at + each - 1)]),)
    return registers


@triton.jit
def _column_step(column: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Which of the steps that share a set it is for. Spare columns repeat them."""
    return column // plan.tokens % plan.shared


@triton.jit
def _inputs(
    tensors: tl.tuple, strides: tl.tuple, token: tl.tuple, round: tl.tensor, group: tl.constexpr,
    plan: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each input, the loads of each set of tokens, or those that all sets share."""
    thread = tl.arange(0, 32 * plan.warps)
    step = tl.minimum(round, plan.rounds - 1) * plan.fragments.steps + group * plan.shared
    step += _column_step(thread // 4 % 8, plan)
    col_bit: tl.constexpr = 3 if plan.transposed else plan.fragments.col_bit
    col, loaded = step * plan.fragments.step + (thread % 4 << col_bit), ()
    for input in tl.static_range(len(tensors)):
        own, sets = strides[input], ()
        for set in tl.static_range(tl.constexpr(plan.sets if len(own) > 1 else 1)):
            row = tensors[input] + token[set] * own[0] if len(own) > 1 else tensors[input]
            sets += (_raw(row, own[len(own) - 1], col, tl.constexpr(plan.runs[input]), plan),)
        loaded += (sets,)
    return loaded


@triton.jit
def _term(
    weights: tl.tuple, row: tl.tensor, col: tl.tensor, at: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    which: tl.constexpr = plan.fragments.rows[at][0]
    scale: tl.constexpr = plan.weights[which].scale
    offset: tl.constexpr = plan.weights[which].offset
    row, zeros = (
        tl.minimum(row + plan.fragments.rows[at][1], plan.outputs - 1),
        tl.zeros(row.shape, tl.float32),
    )
    scales = tl.broadcast_to(evaluate(scale, weights[which], row, col), row.shape)
    if offset is not None:
        zeros = tl.broadcast_to(evaluate(offset, weights[which], row, col), row.shape)
    return scales, zeros


@triton.jit
def _terms(
    weights: tl.tuple, row: tl.tensor, round: tl.tensor, group: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """The scale and the offset of each row, for each of the two columns that a thread gets."""
    thread, terms = tl.arange(0, 32 * plan.warps), ()
    first = tl.minimum(round, plan.rounds - 1) * plan.fragments.steps + group * plan.shared
    for at in tl.static_range(len(plan.fragments.rows)):
        for column in tl.static_range(2 if plan.tokens == 1 else 1):
            step = first + _column_step(thread % 4 * 2 + column, plan)
            terms += _term(weights, row, step * plan.fragments.step, at, plan)
    return terms


@triton.jit
def _step_sums(
    words: tl.tuple, tables: tl.tuple, x: tl.tuple, step: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """For each row, set and column."""
    dtype: tl.constexpr = plan.dtype
    zeros, sums = tl.zeros((32 * plan.warps,), tl.float32), ()
    for row in tl.static_range(0, len(plan.fragments.rows), 2):
        upper, lower = (
            decoded(words, tables[plan.fragments.rows[row][0]], step, row, plan),
            decoded(words, tables[plan.fragments.rows[row + 1][0]], step, row + 1, plan),
        )
        above, below = (), ()
        for set in tl.static_range(tl.constexpr(plan.sets)):
            own = (zeros, zeros, zeros, zeros)
            for at in tl.static_range(0, len(upper), 2):
                own = mma(
                    (upper[at], upper[at + 1]),
                    (lower[at], lower[at + 1]),
                    (x[set][at], x[set][at + 1]),
                    own,
                    dtype,
                )
            above += (own[0], own[1])
            below += (own[2], own[3])
        sums += above + below
    return sums


@triton.jit
def _x_sums(x: tl.tuple, plan: tl.constexpr) -> tl.tuple:
    """For each set and column, as the products with a row of ones."""
    dtype: tl.constexpr = plan.dtype
    zeros, sums = tl.zeros((32 * plan.warps,), tl.float32), ()
    one = pair_of(
        narrow_as(zeros + 1, dtype), narrow_as(zeros + (plan.decoding != "split_table"), dtype)
    )
    for set in tl.static_range(tl.constexpr(plan.sets)):
        own = (zeros, zeros, zeros, zeros)
        for at in tl.static_range(0, len(x[0]), 2):
            own = mma((one, one), (one, one), (x[set][at], x[set][at + 1]), own, dtype)
        sums += (own[0], own[1])
    return sums


@triton.constexpr_function
def _term_of(plan: Plan, at: int) -> int:
    row = at // (2 * plan.sets)
    return 2 * (2 * row + at % 2 if plan.tokens == 1 else row)


@triton.jit
def _added(
    totals: tl.tuple,
    sums: tl.tuple,
    x: tl.tuple,
    terms: tl.tuple,
    exists: tl.tensor,
    plan: tl.constexpr,
) -> tl.tuple:
    thread, added = tl.arange(0, 32 * plan.warps), ()
    if plan.has_offset:
        x_sums = _x_sums(x, plan)
    for at in tl.static_range(len(totals)):
        total = totals[at] + sums[at] * terms[_term_of(plan, at)]
        if plan.has_offset:
            total += x_sums[at % (2 * plan.sets)] * terms[_term_of(plan, at) + 1]
        counts = exists & (thread % 4 * 2 + at % 2 < plan.tokens * plan.shared)
        added += (tl.where(counts, total, totals[at]),)
    return added


@triton.jit
def _reduced(totals: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    """[tokens, channels, weights], from the sums of all warps and columns."""
    count: tl.constexpr = len(plan.weights)
    rows: tl.constexpr = len(plan.fragments.rows) // count
    below: tl.constexpr = 1 << plan.fragments.row_bit
    tokens: tl.constexpr = plan.sets * plan.tokens
    sums = tl.reshape(stacked(totals), (8 * plan.warps, 4, len(totals) // 2, 2))
    sums = tl.permute(sums, (0, 2, 1, 3))
    sums = tl.reshape(sums, (plan.warps, 4 * len(totals), 8 // plan.tokens, plan.tokens))
    sums = tl.reshape(tl.sum(tl.sum(sums, 2), 0), (8, count, rows // below, below, tokens))
    return tl.reshape(tl.permute(sums, (4, 2, 0, 3, 1)), (tokens, 8 * rows, count))


@triton.jit
def _statistics(
    inputs: Inputs, first: tl.tensor, tokens: tl.tensor, work: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """Those of the norms, for each thread's token."""
    known = ()
    for _ in tl.static_range(2 * len(work.prologue.norms)):
        known += (tl.zeros((32 * plan.warps,), tl.float32),)
    if len(known):
        for at in range(plan.tokens):
            token = tl.minimum(first + at, tokens - 1) + tl.arange(0, 1)
            own, kept = statistics_by_chunks(inputs, token, token >= 0, work), ()
            is_own = tl.arange(0, 32 * plan.warps) // 4 % plan.tokens == at
            for which in tl.static_range(len(own)):
                kept += (tl.where(is_own, own[which], known[which]),)
            known = kept
    return known


@triton.jit
def _round(
    state: tl.tuple, fixed: tl.tuple, done: tl.tensor, prologue: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """The one after so many that all warps have `done`. It also loads for the warp's next.

    ptxas would move those loads to its end. With `double_buffer` a branch holds them back there.
    """
    totals, words, terms, inputs = state
    weights, bases, tables, tensors, strides, token, statistics, row = fixed
    groups: tl.constexpr = plan.fragments.steps // plan.shared
    goes_on: tl.constexpr = plan.rounds > plan.warps
    thread = tl.arange(0, 32 * plan.warps)
    round, column = thread // 32 + done, thread % 4 * 2
    later, later_words, later_terms = round + plan.warps, words, ()
    if goes_on and plan.double_buffer:
        later_terms, terms = terms, ()
        if done + plan.warps < plan.rounds:
            later_words = load_codes(bases, later, plan)
        for group in tl.static_range(groups):
            terms += (_terms(weights, row, round, group, plan),)
    for group in tl.static_range(groups):
        x = ()
        for set in tl.static_range(tl.constexpr(plan.sets)):
            x += (_activation(inputs, set, statistics[set], tensors, prologue, plan),)
        if group + 1 < groups:
            inputs = _inputs(tensors, strides, token, round, group + 1, plan)
        elif goes_on:
            inputs = _inputs(tensors, strides, token, later, 0, plan)
        if goes_on and not plan.double_buffer:
            later_terms += (_terms(weights, row, later, group, plan),)
        sums = _step_sums(words, tables, x, group * plan.shared, plan)
        for step in tl.static_range(1, tl.constexpr(plan.shared)):
            fresh, kept = _step_sums(words, tables, x, group * plan.shared + step, plan), ()
            for at in tl.static_range(len(fresh)):
                is_own = _column_step(column + at % 2, plan) == step
                kept += (tl.where(is_own, fresh[at], sums[at]),)
            sums = kept
        totals = _added(totals, sums, x, terms[group], round < plan.rounds, plan)
    if goes_on and not plan.double_buffer:
        later_words = load_codes(bases, later, plan)
    if goes_on:
        words, terms = later_words, later_terms
    return totals, words, terms, inputs


@triton.jit
def quantised_sums(
    inputs: Inputs,
    weights: tl.tuple,
    first_token: tl.tensor,
    tokens: tl.tensor,
    first_channel: tl.tensor,
    work: tl.constexpr,
    index: tl.constexpr,
    waits: tl.constexpr,
) -> tl.tuple:
    """Those of the weight, and of the up projection if `weights` has one."""
    plan: tl.constexpr = work.plans[index]
    prologue: tl.constexpr = work.prologue
    groups: tl.constexpr = plan.fragments.steps // plan.shared
    thread = tl.arange(0, 32 * plan.warps)
    round, g, t = thread // 32, thread // 4 % 8, thread % 4
    row = first_channel + (g << plan.fragments.row_bit)

    bases, terms, tables = (), (), ()
    for at in tl.static_range(len(plan.fragments.bases)):
        bases += (base_of(weights, row, t << plan.fragments.col_bit, at, plan),)
    words = load_codes(bases, round, plan)
    for group in tl.static_range(groups):
        terms += (_terms(weights, row, round, group, plan),)
    for which in tl.static_range(len(plan.weights)):
        tables += (table_of(weights, which, plan),)
    if waits:
        gdc_wait()

    token, statistics, totals = (), (), ()
    for set in tl.static_range(tl.constexpr(plan.sets)):
        token += (tl.minimum(first_token + 8 * set + g % plan.tokens, tokens - 1).to(tl.int64),)
    loaded = _inputs(inputs.tensors, inputs.strides, token, round, 0, plan)
    for set in tl.static_range(tl.constexpr(plan.sets)):
        statistics += (_statistics(inputs, first_token + 8 * set, tokens, work, plan),)
    for _ in tl.static_range(tl.constexpr(2 * plan.sets * len(plan.fragments.rows))):
        totals += (tl.zeros((32 * plan.warps,), tl.float32),)

    state = (totals, words, terms, loaded)
    fixed = (weights, bases, tables, inputs.tensors, inputs.strides, token, statistics, row)
    if plan.rounds <= plan.warps:
        state = _round(state, fixed, 0, prologue, plan)
    else:
        for done in range(0, plan.rounds, plan.warps):
            state = _round(state, fixed, done, prologue, plan)

    totals, checked = state[0], ()
    for at in tl.static_range(len(totals)):
        checked += (totals[at] if at else in_own_thread(totals[0]),)
    sums = _reduced(checked, plan)
    if len(plan.weights) == 2:
        gates, ups = tl.split(sums)
    else:
        gates = tl.reshape(sums, (sums.shape[0], sums.shape[1]))
        ups = gates
    return gates, ups
