"""Where a quantised weight's codes lie in memory, and how vectors of a CPU take them from there.

Planners ask with the strides that they expect, and kernels again with the real ones.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from opgraft.common.rounding import ceil_div
from opgraft.declarations.problem import Operand, Problem
from opgraft.declarations.views import Matrix
from opgraft.ir.digits import Digits, Positions, digits_of, position, positions, simplified, split
from opgraft.ir.quantisation import Lookup, Number, Read, Scheme, apply, is_table
from opgraft.ir.types import NIBBLE_DTYPES
from opgraft.ir.weights import Quantised

_MOST_CHECKED = 1 << 20
_LONGEST_RUN = 128
"""Of input channels that a kernel unrolls with one scale."""
_LONGEST_ROUNDED = 32
"""Of an activation's channels that are rounded with one scale."""


Stored = Mapping[str, Matrix]


def _expected(operand: Operand) -> Matrix:
    *leading, cols = (size or 1 for size in operand.shape or (1,))
    rows, is_turned = math.prod(leading), len(leading) == 1 and operand.contiguous_axis == 0
    step = 2 if operand.contiguous_axis is None else 1  # Any gap does as well as another.
    return Matrix(operand.dtype, rows, cols, *((1, rows) if is_turned else (cols * step, step)))


def schemes_of(problem: Problem[Any]) -> list[tuple[Scheme, Stored]]:
    """Of its quantised weights, with the strides that are expected."""
    return [
        in_bytes(
            own.format.scheme,
            dict(zip(own.format.parts, map(_expected, own.parts), strict=True)),
        )
        for own in problem.attrs.weights(problem.operands)
        if isinstance(own.format, Quantised)
    ]


def in_bytes(scheme: Scheme, stored: Stored) -> tuple[Scheme, Stored]:
    """With each tensor of nibbles as the bytes that hold it. Signed ones are then 8 too high."""
    nibbles = {name: part for name, part in stored.items() if part.dtype in NIBBLE_DTYPES}
    if not nibbles:
        return scheme, stored
    add = 8 * (stored["weight"].dtype == "int4")

    def unpacked(read: Read) -> Read:
        return (
            replace(read, repeat=2, bits=4, shifts=(0, 4), add=add)
            if read.part in nibbles
            else read
        )

    scheme = scheme.changed(unpacked)
    zero = scheme.zero if "zero" in nibbles else apply("add", scheme.zero, Number(add))
    flat = {
        n: Matrix.contiguous("uint8", [ceil_div(p.rows * p.cols, 2)]) for n, p in nibbles.items()
    }
    return replace(scheme, zero=zero), {**stored, **flat}


class CodeRows(NamedTuple):
    """Codes in the order of the input channels, lowest bits first. Addresses count bytes."""

    bits: int
    sign: int
    """The highest bit of a signed code, which is flipped. Otherwise 0."""
    run: int
    """So many input channels share their terms."""
    start: int
    pitch: int
    outputs: int
    inputs: int
    scale_bytes: int
    """Those of one row."""
    zero: int
    """That of all codes, if it is one whole number. Otherwise -1."""
    zero_rise: int
    """What the flip adds to the codes beyond what their scheme does."""


def code_rows(scheme: Scheme, stored: Stored) -> CodeRows | None:
    """None unless its codes are integers that lie so, and it has no offset."""
    codes, (outputs, inputs), group = scheme.codes, scheme.matrix, scheme.group
    if not isinstance(codes, Read) or codes.index or codes.shift or scheme.offset != Number(0):
        return None
    part, bits, (rows, cols) = stored[codes.part], codes.bits or 8, codes.axes
    is_plain = part.dtype in ("int8", "uint8") and part.stride in (0, 1) and len(rows) <= 1
    is_plain &= (
        codes.shifts == (*range(0, 8, bits),)[: 8 * (bits < 8)] and codes.repeat == 8 // bits
    )
    is_plain &= cols == simplified([(inputs, 1)], inputs) and codes.add in (0, 1 << bits - 1)
    start, pitch = (divmod(n, codes.repeat) for n in (codes.start, position(rows, 1)))
    run = math.gcd(group * (group < inputs), _LONGEST_ROUNDED)
    if (
        not is_plain
        or start[1]
        or pitch[1]
        or pitch[0] < 0
        or run < _LONGEST_ROUNDED // 2
        or "scale" not in stored
    ):
        return None
    sign, zero, scales = codes.add or 128 * (part.dtype == "int8"), scheme.zero, stored["scale"]
    raised = zero.value + sign - codes.add if isinstance(zero, Number) else -1
    scale_bytes = scales.rows * scales.cols * scales.bits // 8 // outputs
    whole = int(raised) if raised in range(256) else -1
    return CodeRows(
        bits, sign, run, start[0], pitch[0], outputs, inputs, scale_bytes, whole, sign - codes.add
    )


class BitLayout(NamedTuple):
    """The address of each value's lowest bit is `start`, plus what each of its indices adds."""

    start: int
    rows: Digits
    cols: Digits
    bits: int

    def beyond(self, rows: int, cols: int) -> list[Digits] | None:
        """The digits that count blocks of this size along each axis, if there are such."""
        counting = []
        for digits, count in ((self.rows, rows), (self.cols, cols)):
            endless = (*digits[:-1], (count << 32, digits[-1][1])) if digits else ()
            if not (parts := split(endless, count)):
                return None
            counting.append(parts[1])
        return counting

    def block(self, rows: int, cols: int) -> Positions | None:
        """The addresses in the first such block, if all others are whole bytes further on."""
        counting = self.beyond(rows, cols)
        if not counting or any(stride % 8 for digits in counting for _, stride in digits):
            return None
        return self.start + positions(self.rows, rows)[:, None] + positions(self.cols, cols)


@functools.lru_cache(maxsize=1024)
def bit_layout(read: Read, matrix: tuple[int, int], stored: Matrix) -> BitLayout | None:
    """None unless the two indices add up. An `index` is taken as 0, and may move whole rows."""
    period = read.repeat * (stored.cols if stored.stride is None else 1)

    def address(place: Positions) -> Positions:
        element, slot = np.divmod(read.start + place, read.repeat)
        offset = (
            element // stored.cols * stored.row_stride + element % stored.cols * stored.col_stride
        )
        if stored.stride is not None:
            offset = element * stored.stride
        first: Positions = offset * stored.bits
        return first + np.array(read.shifts)[slot] if read.bits else first

    rows, cols = map(positions, read.axes, matrix)
    # Whether a sum carries into the next element or row depends on the remainders alone.
    few_rows, few_cols = (
        own[np.unique(own % period, return_index=True)[1]] for own in (rows, cols)
    )
    if len(few_rows) * len(few_cols) > _MOST_CHECKED or read.index_digit[1] % period:
        return None
    start = int(address(rows[:1])[0])
    apart = address(few_rows)[:, None] + address(few_cols) - start
    by_row, by_col = digits_of(address(rows)), digits_of(address(cols))
    if by_row is None or by_col is None or (address(few_rows[:, None] + few_cols) != apart).any():
        return None
    return BitLayout(start, by_row, by_col, read.bits or stored.bits)


def codes_layout(scheme: Scheme, stored: Stored) -> BitLayout | None:
    """None unless a fixed shift and a small table or a conversion give each code's value."""
    codes, read = scheme.codes, scheme.stored_codes
    part = stored[read.part]
    bits = read.bits or part.bits
    if read.index or read.shift or bits not in (1, 2, 4, 8) or part.dtype == "e8m0":
        return None
    if read.add not in (0, 1 << bits - 1):
        return None
    if any(shift % bits or shift + bits > part.bits for shift in read.shifts):
        return None
    if is_table(codes):
        entries = len(codes.values) if isinstance(codes, Lookup) else codes.index_digit[0]
        if bits > 4 or entries < 1 << bits:
            return None
    return bit_layout(read, scheme.matrix_of(read), part)


def is_along_rows(scheme: Scheme, stored: Stored) -> bool:
    """Whether neighbouring input channels lie closer together than neighbouring outputs."""
    read = scheme.stored_codes
    if not (layout := bit_layout(read, scheme.matrix_of(read), stored[read.part])):
        return True
    outputs, inputs = (np.ptp(positions(digits, 16)) for digits in (layout.rows, layout.cols))
    return bool(inputs <= outputs or not outputs)


class Vector(NamedTuple):
    """A code from each lane of a load. The first is at `row` and `col` of its block."""

    offset: int
    """In bytes."""
    shift: int
    row: int
    col: int


class Block(NamedTuple):
    """Codes that fill a few vector loads. The weight is covered with such blocks."""

    layout: BitLayout
    """With the first block's lowest address as its start."""
    rows: int
    cols: int
    lane_bytes: int
    vectors: tuple[Vector, ...]
    lanes: tuple[int, ...]
    """In a block of one row, the input channel of each lane of each vector. Otherwise, how far
    each lane's output channel is from the first."""
    run: int
    """So many input channels share a scale."""


def row_block(scheme: Scheme, stored: Stored, lanes: int) -> Block | None:
    """One vector of bytes from one row, in any order: the activation is put into the same."""
    if (
        not (layout := codes_layout(scheme, stored))
        or scheme.matrix_of(scheme.stored_codes) != scheme.matrix
    ):
        return None
    cols, shifts = lanes * 8 // layout.bits, range(0, 8, layout.bits)
    addresses, run = layout.block(1, cols), _run(scheme, cols)
    if addresses is None or not run or (first := int(addresses.min())) % 8:
        return None
    while not layout.beyond(1, run):  # A kernel finds the blocks of each run as in the first.
        run //= 2
    channels = {int(address) - first: channel for channel, address in enumerate(addresses[0])}
    wanted = [8 * lane + shift for shift in shifts for lane in range(lanes)]
    if channels.keys() != set(wanted):
        return None
    vectors = tuple(Vector(0, shift, 0, 0) for shift in shifts)
    order = tuple(map(channels.__getitem__, wanted))
    return Block(layout._replace(start=first), 1, cols, 1, vectors, order, run)


def column_block(scheme: Scheme, stored: Stored, lanes: int) -> Block | None:
    """Each vector has several output channels of one input channel."""
    if not (layout := codes_layout(scheme, stored)):
        return None
    widths = (1,) if not scheme.stored_codes.bits else (1, 2, 4)
    for rows, cols, width in itertools.product((4 * lanes, 8 * lanes), (1, 2, 4, 8, 16), widths):
        addresses, run = layout.block(rows, cols), _run(scheme, cols)
        fits = rows <= scheme.matrix_of(scheme.stored_codes)[0]
        if addresses is None or not (run and fits) or (first := int(addresses.min())) % 8:
            continue
        if found := _vectors(addresses - first, lanes, width, layout.bits):
            return Block(layout._replace(start=first), rows, cols, width, *found, run)
    return None


def _vectors(
    addresses: Positions, lanes: int, lane_bytes: int, bits: int
) -> tuple[tuple[Vector, ...], tuple[int, ...]] | None:
    places = dict[int, tuple[int, int]]()
    for (row, col), address in np.ndenumerate(addresses):
        places[int(address)] = row, col
    vectors, patterns, step = list[Vector](), set[tuple[int, ...]](), 8 * lane_bytes
    while places:
        first = min(places)
        for shift in range(0, step, bits):
            taken = [places.pop(first + lane * step + shift, None) for lane in range(lanes)]
            if not all(taken) or first % 8 or len({own[1] for own in taken if own}) > 1:
                return None
            rows = [own[0] for own in taken if own]
            patterns.add(tuple(row - rows[0] for row in rows))
            vectors.append(Vector(first // 8, shift, rows[0], taken[0][1]))  # type: ignore[index]
    pattern = patterns.pop()
    is_even = pattern == tuple(range(0, lanes * pattern[1], pattern[1])) and pattern[1] > 0
    return (tuple(vectors), pattern) if is_even and not patterns else None


def _run(scheme: Scheme, cols: int) -> int:
    """It divides all that is in whole blocks. 0 if a block's own input channels differ in scale."""
    group, inputs = scheme.group, scheme.matrix[1]
    run = math.gcd(group * (group < inputs), inputs // cols * cols, _LONGEST_RUN)
    return run if run % cols == 0 and inputs >= cols else 0


def lane_pattern(
    read: Read,
    matrix: tuple[int, int],
    stored: Matrix,
    axis: int,
    firsts: Positions,
    steps: Positions,
) -> list[tuple[int, int]] | None:
    """How each lane's element and shift differ from the first's, if that is the same everywhere.

    The lanes are `steps` along `axis` from one of `firsts`, at any place on the other axis.
    """
    if not (layout := bit_layout(read, matrix, stored)):
        return None
    axes = layout.rows, layout.cols
    along, across = (positions(axes[own], matrix[own]) for own in (axis, 1 - axis))
    lanes = firsts[:, None] + steps
    if not len(firsts) or lanes[0, -1] >= len(along):
        return None
    addresses = layout.start + along.take(lanes, mode="clip")
    alike = addresses[:, :1] + addresses[0] - addresses[0, 0]
    if ((addresses != alike) & (lanes < len(along))).any():  # A last vector may be short.
        return None
    addresses = alike
    elements, shifts = np.divmod(addresses, stored.bits)
    moves = (across % stored.bits).any() or (shifts != shifts[0]).any()
    if moves and (shifts != shifts[:, :1]).any():
        return None
    return [
        *zip(
            (elements[0] - elements[0, 0]).tolist(),
            (shifts[0] - shifts[0, 0]).tolist(),
            strict=True,
        )
    ]
