"""How a warp loads a quantised weight's codes, and decodes them into operands of `mma`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from msgspec.structs import replace

from opgraft.declarations.linear.fragments import Codes, Fragments, codes_of, fragments_of
from opgraft.declarations.linear.packing import Stored
from opgraft.declarations.linear.triton import Mma
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.fused.norm import merged_roles
from opgraft.ir.quantisation import Lookup, Number, Read, Scheme, apply, is_table
from opgraft.ir.weights import Quantised
from opgraft.kernels.triton.common import INTERPRETED, narrow_as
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
    in_own_register,
    load_words,
    masked,
    pair_of,
    picked_bytes,
)

_FACTORS = 4096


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
    double_buffer: bool
    tokens: int
    """Of one set of columns."""
    sets: int
    shared: int
    """So many steps share a set."""
    has_offset: bool
    runs: tuple[int, ...]
    """How many neighbours of the activation, and of each operand of its norms, one load takes."""
    transposed: bool
    """Whether four threads have pairs in turns. Each then loads eight, and they swap."""


def plans_of(attrs: LinearAttrs, kernel: Mma, matrices: Mapping[str, Matrix]) -> tuple[Plan, ...]:
    weights = [
        (own.format.scheme, dict(zip(own.format.parts, own.parts, strict=True)))
        for own in attrs.weights(matrices)
        if isinstance(own.format, Quantised)
    ]
    results = zip(*[iter(weights)] * attrs.rows_per_channel, strict=True)
    dtype = attrs.activation_dtype(matrices["x"].dtype)
    inputs = [matrices[name] for name in merged_roles(attrs.norms)]
    return tuple(_plan_of(own, kernel, dtype, inputs) for own in results)


def _plan_of(
    weights: Sequence[tuple[Scheme, Stored]],
    kernel: Mma,
    dtype: str,
    vectors: Sequence[Matrix],
) -> Plan:
    found = tuple(codes for own in weights if (codes := codes_of(*own, dtype)))
    is_whole = len(found) == len(weights) and dtype != "fp32"
    if not is_whole or not (fragments := fragments_of(found, kernel.tile[1], kernel.steps)):
        raise ValueError(f"the kernel {kernel.name} cannot load this weight with these strides")

    cols = sorted(fragments.cols)
    in_turns = [at // 2 * 8 + at % 2 for at in range(len(cols) // 8 * 8)]
    transposed = fragments.col_bit == 1 and cols == in_turns

    def run(row: Matrix) -> int:
        is_dense = row.dtype != "fp32" and row.col_stride == 1
        longest = min(1 << fragments.col_bit + 2 * transposed, 8) if is_dense else 1
        return longest if not row.row_stride % longest else 1

    own = tuple(
        _weight(*weight, codes, dtype) for weight, codes in zip(weights, found, strict=True)
    )
    (layout, decoding, (outputs, inputs), step), tokens = found[0], min(kernel.tile[0], 8)
    return Plan(
        fragments, own, decoding, layout.bits, dtype, outputs, inputs // (step * kernel.steps),
        kernel.warps, kernel.double_buffer, tokens, kernel.tile[0] // tokens,
        min(8 // tokens, kernel.steps), any(weight.offset for weight in own),
        tuple(map(run, vectors)), transposed,
    )  # fmt: skip


def _weight(scheme: Scheme, stored: Stored, found: Codes, dtype: str) -> _Weight:
    resolve = functools.partial(resolved, scheme=scheme, stored=[*stored.values()], in_warp=True)
    read, codes, scale, half = (
        scheme.stored_codes,
        scheme.codes,
        scheme.scale,
        1 << found.layout.bits - 1,
    )
    is_signed = not read.bits and stored["weight"].dtype == "int8"
    zero = apply("sub", scheme.zero, Number(half * (found.decoding == "integer" and not is_signed)))
    offset, table = scheme.offset, None
    if zero != Number(0):
        offset = apply("sub", offset, apply("mul", zero, scale))
    if isinstance(codes, Lookup):
        if found.decoding == "table":
            factor, values = _in_16_bits(codes.values, dtype)
            codes, scale = replace(codes, values=values), apply("mul", scale, Number(1 / factor))
        table = resolve(codes)
    elif is_table(codes) and isinstance(codes, Read):
        table = resolve(replace(codes, axes=((), ((2 * half, codes.index_digit[1]),)), index=None))
    rows, cols = (Axis.of(digits, True) for digits in (found.layout.rows, found.layout.cols))
    offset_term = None if offset == Number(0) else resolve(offset)
    return _Weight(rows, cols, half if is_signed else read.add, table, resolve(scale), offset_term)


@functools.cache
def _in_16_bits(values: tuple[float, ...], dtype: str) -> tuple[float, tuple[float, ...]]:
    """A factor, and the table times it, rounded. The best one leaves NF4 a third of its error."""
    factors = 1 + np.arange(_FACTORS)[:, None] / _FACTORS
    rounded = (factors * values).astype(ml_dtypes.bfloat16 if dtype == "bf16" else np.float16)
    best = np.square(rounded.astype(np.float64) / factors - values).sum(1).argmin()
    return float(factors[best, 0]), tuple(map(float, rounded[best]))


@triton.jit
def load_codes(bases: tl.tuple, round: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    """The words of one round. Past the last they are 0."""
    col, exists = round * (plan.fragments.step * plan.fragments.steps), round < plan.rounds
    starts, words = (), ()
    for at in tl.static_range(len(bases)):
        starts += (bases[at] + _bytes_along(col, at, plan),)
    for at in tl.static_range(len(plan.fragments.loads)):
        pointers = starts[plan.fragments.loads[at].base] + plan.fragments.loads[at].offset
        words += load_words(pointers, plan.fragments.loads[at].size, exists, True)
    return words


@triton.jit
def _bytes_along(col: tl.tensor, at: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    cols: tl.constexpr = plan.weights[plan.fragments.bases[at][0]].cols
    return position(col, cols) >> 3


@triton.jit
def base_of(
    weights: tl.tuple, row: tl.tensor, col: tl.tensor, at: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    which: tl.constexpr = plan.fragments.bases[at][0]
    rows: tl.constexpr = plan.weights[which].rows
    cols: tl.constexpr = plan.weights[which].cols
    row = tl.minimum(row + plan.fragments.bases[at][1], plan.outputs - 1)
    bits = position(row, rows) + position(col, cols)
    return weights[which][0].to(tl.pointer_type(tl.uint8)) + (bits >> 3)


@triton.jit
def _entry(
    weights: tl.tuple, code: tl.tensor, which: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    table: tl.constexpr = plan.weights[which].table
    code = (code + plan.weights[which].add) & ((1 << plan.bits) - 1)
    return (
        looked_up(code, table)
        if table.kind == "lookup"
        else evaluate(table, weights[which], code, code)
    )


@triton.jit
def table_of(weights: tl.tuple, which: tl.constexpr, plan: tl.constexpr) -> tl.tuple:
    """In each thread, four words of low bytes and four of high ones.

    Or, split, each lane has the value of one code as the sum of two 16-bit floats.
    """
    dtype: tl.constexpr = plan.dtype
    thread = tl.arange(0, 32 * plan.warps)
    if plan.decoding == "table":
        lows, highs = (), ()
        for first in tl.static_range(0, 16, 4):
            four = ()
            for at in tl.static_range(4):
                four += (narrow_as(_entry(weights, thread * 0 + first + at, which, plan), dtype),)
            lower, upper = pair_of(four[0], four[1]), pair_of(four[2], four[3])
            lows += (in_own_register(picked_bytes(lower, upper, 0x6420)),)
            highs += (in_own_register(picked_bytes(lower, upper, 0x7531)),)
        words = lows + highs
    elif plan.decoding == "split_table":
        value = _entry(weights, thread, which, plan)
        high = narrow_as(value, dtype)
        words = (pair_of(high, narrow_as(value - high.to(tl.float32), dtype)),)
    else:
        words = (thread,)
    return words


@triton.jit
def _from_table(word: tl.tensor, shift: tl.constexpr, table: tl.tuple) -> tl.tensor:
    """The two codes of a byte. Three bits of each pick among eight bytes, and the fourth a half.

    All but the last step is shared with the next or the last byte.
    """
    among = (word & 0x77777777) >> (shift // 16 * 16)
    halves = masked(word >> 1, 0x4444, 0x3210) >> (shift // 16 * 16)
    planes = ()
    for at in tl.static_range(0, 8, 4):
        below = picked_bytes(table[at], table[at + 1], among)
        planes += (picked_bytes(below, picked_bytes(table[at + 2], table[at + 3], among), halves),)
    return picked_bytes(planes[0], planes[1], 0x7362 if shift % 16 else 0x5140)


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
def decoded(
    words: tl.tuple, table: tl.tuple, step: tl.constexpr, row: tl.constexpr, plan: tl.constexpr
) -> tl.tuple:
    """The registers of one row."""
    decoding: tl.constexpr = plan.decoding
    dtype: tl.constexpr = plan.dtype
    own: tl.constexpr = plan.fragments.codes[step][row]
    registers = ()
    for at in tl.static_range(0, len(own.words), 1 if decoding == "split_table" else 2):
        if decoding == "split_table":
            pair = from_lane(table[0], words[own.words[at]] >> own.shifts[at])
        elif decoding == "table":
            pair = _from_table(words[own.words[at]], own.shifts[at], table)
        else:
            pair = _pair(
                words[own.words[at]], words[own.words[at + 1]], own.shifts[at], own.shifts[at + 1],
                own.words[at] == own.words[at + 1], decoding, plan.bits,
                plan.weights[plan.fragments.rows[row][0]].add, dtype,
            )  # fmt: skip
        registers += (pair,)
    return registers
