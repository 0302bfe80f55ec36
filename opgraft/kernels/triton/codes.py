"""The sums of a tile of a quantised layer on the matrix units, from codes decoded in registers.

A warp takes a round of a few steps at a time. Each step's sums are scaled afterwards, so no weight
is rounded. With few tokens the instruction's eight columns hold several steps, which share out the
work of loading and normalising the activation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from msgspec.structs import replace
from triton.language.extra.cuda import gdc_wait

from opgraft.declarations.linear.fragments import Fragments, codes_of, fragments_of
from opgraft.declarations.linear.packing import Storage
from opgraft.declarations.linear.triton import Mma
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.fused.rms_norm import RmsNormAttrs
from opgraft.ir.quantisation import Lookup, Number, Read, Scheme, apply
from opgraft.ir.weights import Quantised
from opgraft.kernels.triton.common import INTERPRETED, Rows, narrow_as
from opgraft.kernels.triton.rms_norm import inverse_root, weighted
from opgraft.kernels.triton.sums import squares_of
from opgraft.kernels.triton.terms import (
    Axis,
    Term,
    evaluate,
    looked_up,
    position,
    resolved,
    widen_fp8,
)
from opgraft.kernels.triton.warps import (
    add_pairs,
    e4m3_pair,
    from_lane,
    in_own_thread,
    load_one,
    load_words,
    masked,
    mma,
    pair_of,
)
from opgraft.kernels.views import Matrix


@dataclass(frozen=True)
class _Weight:
    rows: Axis
    cols: Axis
    """Of its codes, in bits."""
    add: int
    table: Term | None
    scale: Term
    offset: Term | None
    """What is left to add, for codes that are counted from the middle of their range."""


@dataclass(frozen=True)
class Plan:
    """For one result."""

    fragments: Fragments
    weights: tuple[_Weight, ...]
    decoding: str
    bits: int
    dtype: str
    outputs: int
    rounds: int
    warps: int
    tokens: int
    """Of one set of columns."""
    sets: int
    shared: int
    """So many steps share a set."""
    has_offset: bool
    x_run: int
    norm_run: int
    """How many neighbours of the activation, and of the norm's weight, one load takes."""
    ahead: int
    fence: int


def plans_of(attrs: LinearAttrs, kernel: Mma, matrices: Mapping[str, Matrix]) -> tuple[Plan, ...]:
    weights = [
        (w.format.scheme, w.parts)
        for w in attrs.weights(matrices)
        if isinstance(w.format, Quantised)
    ]
    results = zip(*[iter(weights)] * attrs.rows_per_channel, strict=True)
    return tuple(_plan_of(own, kernel, attrs.norm, matrices) for own in results)


def _plan_of(
    weights: Sequence[tuple[Scheme, Sequence[Matrix]]],
    kernel: Mma,
    norm: RmsNormAttrs | None,
    matrices: Mapping[str, Matrix],
) -> Plan:
    dtype, stored = (
        (norm or matrices["x"]).dtype,
        [[Storage(*p) for p in parts] for _, parts in weights],
    )
    named = [
        (s, dict(zip(s.parts, own, strict=True)))
        for (s, _), own in zip(weights, stored, strict=True)
    ]
    found = [codes for own in named if (codes := codes_of(*own, dtype))]
    fragments = (
        fragments_of(tuple(found), kernel.tile[1], kernel.steps)
        if len(found) == len(named)
        else None
    )
    if not fragments or dtype == "fp32":
        raise ValueError(f"the kernel {kernel.name} cannot load this weight with these strides")

    def weight(index: int) -> _Weight:
        scheme, (layout, decoding, *_), parts = weights[index][0], found[index], stored[index]
        read, codes, half = scheme.stored_codes, scheme.codes, 1 << layout.bits - 1
        is_signed = not read.bits and parts[0].dtype == "int8"
        middle = Number(half if decoding == "integer" and not is_signed else 0)
        zero, table = apply("sub", scheme.zero, middle), None
        offset = (
            scheme.offset
            if zero == Number(0)
            else apply("sub", scheme.offset, apply("mul", zero, scheme.scale))
        )
        if isinstance(codes, Lookup):
            table = resolved(codes, scheme, parts, True)
        elif decoding == "table" and isinstance(codes, Read):
            row = replace(codes, axes=((), ((2 * half, codes.index_digit[1]),)), index=None)
            table = resolved(row, scheme, parts, True)
        rows, cols = (Axis.of(digits, True) for digits in (layout.rows, layout.cols))
        offset_term = None if offset == Number(0) else resolved(offset, scheme, parts, True)
        add = half if is_signed else read.add
        return _Weight(
            rows, cols, add, table, resolved(scheme.scale, scheme, parts, True), offset_term
        )

    def run(row: Matrix | None) -> int:
        is_dense = row and row.dtype != "fp32" and row.col_stride == 1
        longest = min(1 << fragments.col_bit, 8) if is_dense else 1
        return longest if row and not row.row_stride % longest else 1

    own, tokens = tuple(map(weight, range(len(weights)))), min(kernel.tile[0], 8)
    (layout, decoding, (outputs, inputs), step) = found[0]
    return Plan(
        fragments, own, decoding, layout.bits, dtype, outputs, inputs // (step * kernel.steps),
        kernel.warps, tokens, kernel.tile[0] // tokens, min(8 // tokens, kernel.steps),
        any(w.offset for w in own), run(matrices["x"]), run(matrices.get("norm_weight")), kernel.ahead, kernel.fence,
    )  # fmt: skip


@triton.constexpr_function
def _sorted_cols(plan: Plan, at: int) -> int:
    return sorted(plan.fragments.cols)[at]


@triton.constexpr_function
def _rank(plan: Plan, at: int) -> int:
    """The place of the thread's column `at` among those that it has loaded."""
    return sorted(plan.fragments.cols).index(plan.fragments.cols[at])


@triton.jit
def _codes(bases: tl.tuple, round: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """The words of one round. Past the last they are 0."""
    col, starts, words = round * (plan.fragments.step * plan.fragments.steps), (), ()
    for at in tl.static_range(len(bases)):
        starts += (bases[at] + _bytes_along(col, at, plan),)  # type: ignore[assignment]
    for at in tl.static_range(len(plan.fragments.loads)):
        pointers = starts[plan.fragments.loads[at].base] + plan.fragments.loads[at].offset
        # Narrower loads take the same sectors again.
        words += load_words(
            pointers,
            plan.fragments.loads[at].size,
            round < plan.rounds,
            plan.ahead * (plan.fragments.loads[at].size >= 8),
        )
    return words


@triton.jit
def _bytes_along(col: tl.tensor, at: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    cols: tl.constexpr = plan.weights[plan.fragments.bases[at][0]].cols
    return position(col, cols) >> 3


@triton.jit
def _base(
    weights: tl.tuple, row: tl.tensor, col: tl.tensor, at: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    which: tl.constexpr = plan.fragments.bases[at][0]
    rows: tl.constexpr = plan.weights[which].rows
    cols: tl.constexpr = plan.weights[which].cols
    row = tl.minimum(row + plan.fragments.bases[at][1], plan.outputs - 1)
    bits = position(row, rows) + position(col, cols)
    return weights[which][0].to(tl.pointer_type(tl.uint8)) + (bits >> 3)


@triton.jit
def _table(
    weights: tl.tuple, lane: tl.tensor, which: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    """Each lane has the value of one code, as the sum of two 16-bit floats."""
    table: tl.constexpr = plan.weights[which].table
    dtype: tl.constexpr = plan.dtype
    if table is None:
        pairs = lane
    else:
        code = (lane + plan.weights[which].add) & ((1 << plan.bits) - 1)
        value = (
            looked_up(code, table)
            if table.kind == "lookup"
            else evaluate(table, weights[which], code, code)
        )
        high = narrow_as(value, dtype)
        pairs = pair_of(high, narrow_as(value - high.to(tl.float32), dtype))
    return pairs


@triton.constexpr_function
def _shared_shift(first: int, second: int) -> int:
    """What both codes can still be shifted by, once they are in the halves of one word."""
    return next(first % size for size in (16, 8, 1) if first % size == second % size)


@triton.jit
def _integers(
    both: tl.tensor, bits: tl.constexpr, add: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """In the last bits of a float whose unit they are, a code is that float plus its value."""
    half: tl.constexpr = 1 << (bits - 1)
    if dtype == "fp16":
        codes, less = masked(both, 2 * half - 1, 0x6400 + add), masked(both, 0, 0xE400 + half)
    elif bits < 8:
        codes, less = masked(both, 2 * half - 1, 0x4300 + add), masked(both, 0, 0xC300 + half)
    else:  # A bf16 has seven such bits. The eighth picks 128 or 256 to take away.
        codes, less = masked(both, 127, 0x4300), masked(both, 128, 0xC380 - add)
    return add_pairs(codes, less, dtype)


@triton.jit
def _pair(
    one: tl.tensor, other: tl.tensor, low: tl.constexpr, high: tl.constexpr, same: tl.constexpr,
    decoding: tl.constexpr, bits: tl.constexpr, add: tl.constexpr, dtype: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Two codes as 16-bit floats, from their words and shifts. Integers count from their middle."""
    if decoding == "integer":
        shift: tl.constexpr = _shared_shift(low, high)
        if same and high == low + 16:
            both = one >> low
        else:
            both = (one >> (low - shift) & 0xFFFF | other >> (high - shift) << 16) >> shift
        pair = _integers(both, bits, add, dtype)
    elif INTERPRETED or decoding == "e5m2":
        first, second = widen_fp8(one >> low, decoding), widen_fp8(other >> high, decoding)
        pair = pair_of(narrow_as(first, dtype), narrow_as(second, dtype))
    elif same and high == low + 8:
        pair = e4m3_pair(one >> low, dtype)
    else:
        pair = e4m3_pair(one >> low & 255 | other >> high << 8, dtype)
    return pair


@triton.jit
def _decoded(
    words: tl.tuple, table: tl.tensor, step: tl.constexpr, row: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """The registers of one row."""
    decoding: tl.constexpr = plan.decoding
    dtype: tl.constexpr = plan.dtype
    own: tl.constexpr = plan.fragments.codes[step][row]
    registers = ()  # type: tl.tuple
    for at in tl.static_range(0, len(own.words), 1 if decoding == "table" else 2):
        if decoding == "table":
            registers += (from_lane(table, words[own.words[at]] >> own.shifts[at]),)
        else:
            pair = _pair(
                words[own.words[at]], words[own.words[at + 1]], own.shifts[at], own.shifts[at + 1],
                own.words[at] == own.words[at + 1], decoding, plan.bits,
                plan.weights[plan.fragments.rows[row][0]].add, dtype,
            )  # fmt: skip
            registers += (pair,)
    return registers


@triton.jit
def _raw(
    starts: tl.tensor, stride: tl.tensor, col: tl.tensor, run: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """A thread's columns of a row, in rising order. Runs stay in words until they are used."""
    loaded = ()  # type: tl.tuple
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
def _activation(
    x: tl.tuple, scales: tl.tuple, root: tl.tensor, x_dtype: tl.constexpr, scale_dtype: tl.constexpr,
    norm: tl.constexpr, plan: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Its registers, in the order of the codes'."""
    values = ()  # type: tl.tuple
    for at in tl.static_range(len(plan.fragments.cols)):
        value = _value(x[at // min(plan.x_run, 2)], at % 2, x_dtype)
        if norm is not None:
            normed = value.to(tl.float32) * root
            if norm.weight:
                scale = _value(scales[at // min(plan.norm_run, 2)], at % 2, scale_dtype)
                normed = weighted(normed, scale, norm)
            value = narrow_as(normed, tl.constexpr(norm.dtype))
        values += (value,)
    registers = ()  # type: tl.tuple
    for at in tl.static_range(0, len(values), 1 if plan.decoding == "table" else 2):
        other = values[_rank(plan, at + (plan.decoding != "table"))]
        registers += (pair_of(values[_rank(plan, at)], other),)
    return registers


@triton.jit
def _column_step(column: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Which of the steps that share a set it is for. Spare columns repeat them."""
    return column // plan.tokens % plan.shared


@triton.jit
def _inputs(
    x: tl.tuple, x_stride: tl.tensor, scale: Rows, round: tl.tensor, group: tl.constexpr,
    norm: tl.constexpr, plan: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The loads of each set of tokens, and last those of the norm's weight."""
    thread = tl.arange(0, 32 * plan.warps)
    step = tl.minimum(round, plan.rounds - 1) * plan.fragments.steps + group * plan.shared
    step += _column_step(thread // 4 % 8, plan)
    col, loaded = step * plan.fragments.step + (thread % 4 << plan.fragments.col_bit), ()
    x_run: tl.constexpr = plan.x_run
    norm_run: tl.constexpr = plan.norm_run
    for set in tl.static_range(tl.constexpr(plan.sets)):
        loaded += (_raw(x[set], x_stride, col, x_run, plan),)  # type: ignore[assignment]
    if norm is not None and norm.weight:
        loaded += (_raw(scale.starts, scale.stride, col, norm_run, plan),)  # type: ignore[assignment]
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
            _decoded(words, tables[plan.fragments.rows[row][0]], step, row, plan),
            _decoded(words, tables[plan.fragments.rows[row + 1][0]], step, row + 1, plan),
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
            above += (own[0], own[1])  # type: ignore[assignment]
            below += (own[2], own[3])  # type: ignore[assignment]
        sums += above + below
    return sums


@triton.jit
def _x_sums(x: tl.tuple, plan: tl.constexpr) -> tl.tuple:
    """For each set and column, as the products with a row of ones."""
    dtype: tl.constexpr = plan.dtype
    zeros, sums = tl.zeros((32 * plan.warps,), tl.float32), ()
    one = pair_of(narrow_as(zeros + 1, dtype), narrow_as(zeros + (plan.decoding != "table"), dtype))
    for set in tl.static_range(tl.constexpr(plan.sets)):
        own = (zeros, zeros, zeros, zeros)
        for at in tl.static_range(0, len(x[0]), 2):
            own = mma((one, one), (one, one), (x[set][at], x[set][at + 1]), own, dtype)
        sums += (own[0], own[1])  # type: ignore[assignment]
    return sums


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
        added += (tl.where(counts, total, totals[at]),)  # type: ignore[assignment]
    return added


@triton.constexpr_function
def _term_of(plan: Plan, at: int) -> int:
    row = at // (2 * plan.sets)
    return 2 * (2 * row + at % 2 if plan.tokens == 1 else row)


@triton.jit
def _stacked(values: tl.tuple) -> tl.tensor:
    """Along new axes of size 2."""
    if len(values) == 1:
        stacked = values[0]
    else:
        joined = ()  # type: tl.tuple
        for at in tl.static_range(len(values) // 2):
            joined += (tl.join(values[at], values[at + len(values) // 2]),)
        stacked = _stacked(joined)
    return stacked


@triton.jit
def _reduced(totals: tl.tuple, plan: tl.constexpr) -> tl.tensor:
    """[tokens, channels, weights], from the sums of all warps and columns."""
    count: tl.constexpr = len(plan.weights)
    rows: tl.constexpr = len(plan.fragments.rows) // count
    below: tl.constexpr = 1 << plan.fragments.row_bit
    tokens: tl.constexpr = plan.sets * plan.tokens
    sums = tl.reshape(_stacked(totals), (8 * plan.warps, 4, len(totals) // 2, 2))
    sums = tl.permute(sums, (0, 2, 1, 3))
    sums = tl.reshape(sums, (plan.warps, 4 * len(totals), 8 // plan.tokens, plan.tokens))
    sums = tl.reshape(tl.sum(tl.sum(sums, 2), 0), (8, count, rows // below, below, tokens))
    return tl.reshape(tl.permute(sums, (4, 2, 0, 3, 1)), (tokens, 8 * rows, count))


@triton.jit
def quantised_sums(
    x: tl.tensor,
    x_strides: tl.tuple,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    epsilon: tl.tensor,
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
    norm: tl.constexpr = work.norm
    groups: tl.constexpr = plan.fragments.steps // plan.shared
    thread = tl.arange(0, 32 * plan.warps)
    round, g, t = thread // 32, thread // 4 % 8, thread % 4
    row = first_channel + (g << plan.fragments.row_bit)

    bases, terms, tables = (), (), ()
    for at in tl.static_range(len(plan.fragments.bases)):
        bases += (_base(weights, row, t << plan.fragments.col_bit, at, plan),)  # type: ignore[assignment]
    words = _codes(bases, round, plan)
    for group in tl.static_range(groups):
        terms += (_terms(weights, row, round, group, plan),)  # type: ignore[assignment]
    for which in tl.static_range(len(plan.weights)):
        tables += (_table(weights, thread, which, plan),)  # type: ignore[assignment]
    if waits:
        gdc_wait()

    starts, roots, totals = (), (), ()
    scales = Rows(x if scale is None else scale, tokens, scale_stride)
    for set in tl.static_range(tl.constexpr(plan.sets)):
        token = tl.minimum(first_token + 8 * set + g % plan.tokens, tokens - 1)
        starts += (x + token.to(tl.int64) * x_strides[0],)  # type: ignore[assignment]
    inputs = _inputs(starts, x_strides[1], scales, round, 0, norm, plan)
    for set in tl.static_range(tl.constexpr(plan.sets)):
        roots += (_roots(x, x_strides, epsilon, first_token + 8 * set, tokens, work, plan),)  # type: ignore[assignment]
    for _ in tl.static_range(tl.constexpr(2 * plan.sets * len(plan.fragments.rows))):
        totals += (tl.zeros((32 * plan.warps,), tl.float32),)  # type: ignore[assignment]

    if plan.rounds <= plan.warps:
        totals, _, _, _ = _round(
            totals,
            words,
            terms,
            inputs,
            weights,
            bases,
            tables,
            starts,
            x_strides[1],
            scales,
            roots,
            row,
            round,
            0,
            norm,
            plan,
        )
    else:
        for done in range(0, plan.rounds, plan.warps):
            totals, words, terms, inputs = _round(
                totals,
                words,
                terms,
                inputs,
                weights,
                bases,
                tables,
                starts,
                x_strides[1],
                scales,
                roots,
                row,
                round + done,
                done,
                norm,
                plan,
            )

    checked = ()  # type: tl.tuple
    for at in tl.static_range(len(totals)):
        checked += (totals[at] if at else in_own_thread(totals[0]),)
    sums = _reduced(checked, plan)
    if len(plan.weights) == 2:
        gates, ups = tl.split(sums)
    else:
        gates = tl.reshape(sums, (sums.shape[0], sums.shape[1]))
        ups = gates
    return gates, ups


@triton.jit
def _roots(
    x: tl.tensor, x_strides: tl.tuple, epsilon: tl.tensor, first: tl.tensor, tokens: tl.tensor,
    work: tl.constexpr, plan: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The norm's factor for each thread's token."""
    norm: tl.constexpr = work.norm
    width: tl.constexpr = work.in_features
    roots = tl.zeros((32 * plan.warps,), tl.float32)
    if norm is not None:
        for at in range(plan.tokens):
            token = tl.minimum(first + at, tokens - 1).to(tl.int64) + tl.arange(0, 1)
            rows = Rows(x + token * x_strides[0], token >= 0, x_strides[1])
            squares = tl.sum(squares_of(rows, width, tl.constexpr(work.chunk)))
            is_own = tl.arange(0, 32 * plan.warps) // 4 % plan.tokens == at
            roots = tl.where(is_own, inverse_root(squares, epsilon, norm, width), roots)
    return roots


@triton.jit
def _round(
    totals: tl.tuple, words: tl.tuple, terms: tl.tuple, inputs: tl.tuple, weights: tl.tuple,
    bases: tl.tuple, tables: tl.tuple, starts: tl.tuple, x_stride: tl.tensor, scales: Rows,
    roots: tl.tuple, row: tl.tensor, round: tl.tensor, done: tl.tensor, norm: tl.constexpr, plan: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """As each register comes free, it is loaded for the warp's next round."""
    groups: tl.constexpr = plan.fragments.steps // plan.shared
    goes_on: tl.constexpr = plan.rounds > plan.warps
    column = tl.arange(0, 32 * plan.warps) % 4 * 2
    next_round, next_words, next_terms = round + plan.warps, words, ()
    if plan.fence and goes_on:
        if done + plan.warps < plan.rounds:
            next_words = _codes(bases, next_round, plan)
    if plan.fence == 1 and goes_on:
        next_terms, terms = terms, ()
        for group in tl.static_range(groups):
            terms += (_terms(weights, row, round, group, plan),)
    for group in tl.static_range(groups):
        x = ()  # type: tl.tuple
        for set in tl.static_range(tl.constexpr(plan.sets)):
            x += (
                _activation(
                    inputs[set],
                    inputs[len(inputs) - 1],
                    roots[set],
                    starts[0].dtype.element_ty,
                    scales.starts.dtype.element_ty,
                    norm,
                    plan,
                ),
            )
        if group + 1 < groups:
            inputs = _inputs(starts, x_stride, scales, round, group + 1, norm, plan)
        elif goes_on:
            inputs = _inputs(starts, x_stride, scales, next_round, 0, norm, plan)
        if goes_on and plan.fence != 1:
            next_terms += (_terms(weights, row, next_round, group, plan),)  # type: ignore[assignment]
        for step in tl.static_range(tl.constexpr(plan.shared)):
            fresh = _step_sums(words, tables, x, group * plan.shared + step, plan)
            if step == 0:
                sums = fresh
            else:
                kept = ()  # type: tl.tuple
                for at in tl.static_range(len(fresh)):
                    kept += (
                        tl.where(_column_step(column + at % 2, plan) == step, fresh[at], sums[at]),
                    )
                sums = kept
        totals = _added(totals, sums, x, terms[group], round < plan.rounds, plan)
    if goes_on and not plan.fence:
        next_words = _codes(bases, next_round, plan)
    if goes_on:
        words, terms = next_words, next_terms
    return totals, words, terms, inputs
