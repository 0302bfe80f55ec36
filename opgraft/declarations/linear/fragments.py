"""Which codes each thread of a warp loads, so that they are its fragments of `mma.m16n8k16`.

The instruction gives the thread (g, t) of a warp, of 8 by 4, two rows and four input channels.
Which ones does not matter, if the activation's fragment has the same. So a thread takes the codes
that lie together in memory, and no code moves between threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from opgraft.declarations.families import VECTOR_BYTES
from opgraft.declarations.linear.packing import BitLayout, Stored, codes_layout
from opgraft.ir.digits import Positions, bit_strides, position
from opgraft.ir.quantisation import Lookup, Scheme, is_table

ROW_LANES, COL_LANES = 8, 4
_LEAST_STEP, _MOST_PER_THREAD, _BF16_BITS = 16, 32, 8
Decoding = Literal["integer", "table", "split_table", "e4m3", "e5m2"]
"""A `table` has 16-bit values. A split one has two terms for each, and is half as fast."""


class Codes(NamedTuple):
    """What decides how a weight is loaded and decoded."""

    layout: BitLayout
    decoding: Decoding
    matrix: tuple[int, int]
    step: int
    """The input channels of one sum on the matrix units. They share a scale."""


def codes_of(scheme: Scheme, stored: Stored, x_dtype: str) -> Codes | None:
    """None unless `x_dtype` holds each code's value, in one term or in two."""
    codes, layout = scheme.codes, codes_layout(scheme, stored)
    if not layout or scheme.matrix_of(scheme.stored_codes) != scheme.matrix:
        return None
    decoding: Decoding = "integer"
    if is_table(codes):
        if isinstance(codes, Lookup):
            in_range = all(not value or 2**-8 <= abs(value) < 2**14 for value in codes.values)
            bits = max(_significant_bits(value) for value in codes.values)
            # The host's kernels round each weight, by more than we then round the table.
            is_short = bool(scheme.host_kernel) or bits <= _BF16_BITS
        else:
            in_range = is_short = stored[codes.part].dtype == x_dtype
        if x_dtype == "fp16" and not in_range:
            return None
        in_bytes = layout.bits == 4 and abs(position(layout.cols, 1)) == 4
        decoding = "table" if is_short and in_bytes else "split_table"
    elif (dtype := stored["weight"].dtype) in ("e4m3", "e5m2"):
        decoding = "e4m3" if dtype == "e4m3" else "e5m2"
    longest = COL_LANES * min(8 * VECTOR_BYTES // layout.bits, _MOST_PER_THREAD)
    step = math.gcd(scheme.group, scheme.matrix[1], longest, 1 << len(bit_strides(layout.cols)))
    return Codes(layout, decoding, scheme.matrix, step) if step >= _LEAST_STEP else None


def _significant_bits(value: float) -> int:
    numerator, _ = value.as_integer_ratio()
    return len(f"{abs(numerator):b}".rstrip("0"))


class Load(NamedTuple):
    base: int
    offset: int
    """In bytes."""
    size: int


@dataclass(frozen=True)
class Row:
    """For each of a thread's columns, which word of all its loads has the code, and its shift."""

    words: tuple[int, ...]
    shifts: tuple[int, ...]


@dataclass(frozen=True)
class Fragments:
    """A thread's part of one round: some steps, of a tile of one weight or of a gate and an up."""

    step: int
    steps: int
    row_bit: int
    col_bit: int
    """The lowest bit of an output channel that g gives, and of an input channel that t gives."""
    rows: tuple[tuple[int, int], ...]
    """Each as its weight, and what it adds to the thread's first output channel."""
    cols: tuple[int, ...]
    """What each adds to the first input channel. Two in a row share a register."""
    bases: tuple[tuple[int, int], ...]
    """The rows whose addresses are computed. Others are a fixed distance away."""
    loads: tuple[Load, ...]
    """In the order in which the steps need them."""
    codes: tuple[tuple[Row, ...], ...]
    """For each step and row."""

    @property
    def words(self) -> int:
        return sum(max(load.size // 4, 1) for load in self.loads)


@functools.lru_cache(maxsize=1024)
def fragments_of(weights: tuple[Codes, ...], channels: int, steps: int) -> Fragments | None:
    """None if the threads would not all find their codes at the same places of whole bytes."""
    (layout, decoding, (outputs, inputs), step), rows = weights[0], range(channels)
    row_strides = bit_strides(layout.rows)[: channels.bit_length() - 1]
    col_strides = bit_strides(layout.cols)[: step.bit_length() - 1]
    if any(own[1:] != weights[0][1:] for own in weights) or inputs % (step * steps):
        return None
    if len(row_strides) < 3 or channels * len(weights) < 2 * ROW_LANES:
        return None
    row_bit, col_bit = _lane_bit(row_strides, 3), _lane_bit(col_strides, 2)
    own_rows = [row for row in rows if not row >> row_bit & ROW_LANES - 1]
    cols = _paired([c for c in range(step) if not c >> col_bit & COL_LANES - 1], layout, decoding)
    is_ragged = bool(outputs % channels)

    bases, chunks, places = (
        list[tuple[int, int]](),
        dict[Load, int](),
        list[list[tuple[int, int]]](),
    )
    for index, weight in enumerate(weights):
        if (
            decoding == "table"
            and (weight.layout.start + position(weight.layout.cols, cols[0])) % 8
        ):
            return None
        addresses = weight.layout.block(1 if is_ragged else channels, step * steps)
        alignment = _alignment(
            weight.layout, 1 if is_ragged else channels, step * steps, row_bit, col_bit
        )
        if addresses is None or not alignment or not _is_linear(addresses):
            return None
        wanted = [[s * step + col for col in cols] for s in range(steps)]
        for group in [[row] for row in own_rows] if is_ragged else [own_rows]:
            own = addresses[[0] if is_ragged else group][:, wanted]
            for load in _loads(len(bases), {*(own // 8).ravel().tolist()}, alignment):
                inside = (own // 8 >= load.offset) & (own // 8 < load.offset + load.size)
                chunks[load] = int(np.flatnonzero(inside.any((0, 2)))[0])
            places += [[(len(bases), int(a)) for a in row.ravel()] for row in own]
            bases.append((index, group[0]))

    loads = tuple(sorted(chunks, key=chunks.__getitem__))
    words, count = dict[tuple[int, int], tuple[int, int]](), 0
    for base, offset, size in loads:
        words |= {(base, offset + byte): (count + byte // 4, byte % 4) for byte in range(size)}
        count += max(size // 4, 1)

    def row_of(own: list[tuple[int, int]]) -> Row:
        found = [(*words[base, address // 8], address % 8) for base, address in own]
        return Row(
            tuple(word for word, *_ in found), tuple(8 * byte + bit for _, byte, bit in found)
        )

    width = len(cols)
    codes = tuple(tuple(row_of(row[s * width :][:width]) for row in places) for s in range(steps))
    slots = tuple((index, row) for index in range(len(weights)) for row in own_rows)
    return Fragments(step, steps, row_bit, col_bit, slots, cols, tuple(bases), loads, codes)


def _lane_bit(strides: Sequence[int], count: int) -> int:
    """Lanes take the `count` bits that are closest together, past those inside one load."""

    def cost(first: int) -> tuple[int, int, int]:
        own = [abs(stride) for stride in strides[first : first + count]]
        inside = sum(
            8 * VECTOR_BYTES // max(stride, 1) for stride in own if stride < 8 * VECTOR_BYTES
        )
        return sum(stride % 8 != 0 for stride in own), inside, sum(own)

    return min(range(len(strides) - count + 1), key=cost)


def _paired(cols: list[int], layout: BitLayout, decoding: Decoding) -> tuple[int, ...]:
    """One mask takes two integers that are 16 bits apart. A conversion takes neighbouring bytes."""
    if decoding == "table":  # The low nibble of a byte, and then its high one.
        return tuple(col ^ (position(layout.cols, 1) < 0) for col in cols)
    wanted = 16 if decoding == "integer" else 8

    def cost(bit: int) -> tuple[bool, bool, int]:
        stride = abs(position(layout.cols, bit))
        return stride != wanted, stride % wanted != 0, stride

    bit = min((col for col in cols if col.bit_count() == 1), key=cost)
    return tuple(own for col in cols if not col & bit for own in (col, col + bit))


def _alignment(layout: BitLayout, rows: int, cols: int, row_bit: int, col_bit: int) -> int:
    """In bytes, of what lanes, tiles and rounds add to an address. 0 if that is no whole byte."""
    lanes = [position(layout.rows, 1 << row_bit + bit) for bit in range(3)]
    lanes += [position(layout.cols, 1 << col_bit + bit) for bit in range(2)]
    further = [stride for digits in layout.beyond(rows, cols) or () for _, stride in digits]
    bits = math.gcd(*lanes, *further, 8 * VECTOR_BYTES)
    return bits // 8


def _is_linear(addresses: Positions) -> bool:
    """Whether each bit of an index adds its own stride, as a thread's constant offsets assume."""
    for own in (addresses[:, 0], addresses[0]):
        bits = np.arange(len(own))[:, None] >> np.arange(len(own).bit_length() - 1) & 1
        if (own - own[0] != bits @ (own[1 << np.arange(bits.shape[1])] - own[0])).any():
            return False
    return True


def _loads(base: int, wanted: set[int], alignment: int) -> list[Load]:
    """The widest that read no other byte."""
    loads = []
    while wanted:
        first, size = min(wanted), alignment
        while first % size or not wanted.issuperset(range(first, first + size)):
            size //= 2
        loads.append(Load(base, first, size))
        wanted.difference_update(range(first, first + size))
    return loads
