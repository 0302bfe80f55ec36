"""A quantised matrix as a formula over stored tensors: `(codes - zero) * scale + offset`.

Each of the four is a small expression. Its leaves say where in a tensor an element lies, so one
description covers rows of bytes, words of nibbles and the tiles that torch's kernels pack.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeGuard

import numpy as np
from msgspec.structs import replace

from opgraft.common.rounding import ceil_div
from opgraft.ir.digits import Digits, digits_of, positions, simplified, varies
from opgraft.ir.op import Attrs
from opgraft.ir.types import ELEMENT_TYPES, FP8_DTYPES

NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""The normal quantiles of QLoRA."""
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
_TABLE_NAMES = {NF4: "nf4", E2M1: "fp4"}


class _Term(Attrs, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Read(_Term, frozen=True, tag="read"):
    """The element `position // repeat` of a part, in row-major order, or some of its bits."""

    part: str
    axes: tuple[Digits, ...]
    """What the output channel and the input channel each add to the position."""
    start: int = 0
    repeat: int = 1
    bits: int = 0
    """With any, the value is `((element >> shift) + add) % 2**bits`."""
    shifts: tuple[int, ...] = ()
    """For each `position % repeat`."""
    shift: Read | None = None
    """In place of `shifts`, where they are a tensor."""
    add: int = 0
    index: Read | None = None
    """One more digit of the position. It may count from the end. Outside, the value is NaN."""
    index_digit: tuple[int, int] = (1, 0)


class Lookup(_Term, frozen=True, tag="lookup"):
    """A constant table, with a value for each code."""

    values: tuple[float, ...]
    index: Read


class Number(_Term, frozen=True, tag="number"):
    value: float


class Apply(_Term, frozen=True, tag="apply"):
    function: Literal["add", "sub", "mul", "div", "exp2", "bf16", "fp16"]
    """A type rounds to itself. All else is computed in fp32."""
    arguments: tuple[Term, ...]


class Stack(_Term, frozen=True, tag="stack"):
    """So many rows of `first`, and then those of `rest`."""

    rows: int
    first: Read
    rest: Read


Term = Read | Lookup | Number | Apply | Stack
HostKernel = Literal["gemv", "gemm", "dequantize"]
"""With many tokens, it decodes the weight anew for every few, multiplies the codes as they are, or
makes a dense copy."""


def apply(function: Literal["add", "sub", "mul", "div"], lhs: Term, rhs: Term) -> Term:
    if isinstance(lhs, Number) and isinstance(rhs, Number) and function in ("add", "sub"):
        return Number(lhs.value + rhs.value if function == "add" else lhs.value - rhs.value)
    if function == "mul" and lhs == Number(1):
        return rhs
    is_neutral = rhs == Number(int(function in ("mul", "div")))
    return lhs if is_neutral else Apply(function, (lhs, rhs))


def reads_of(*terms: Term | None) -> Iterator[Read]:
    for term in terms:
        match term:
            case Read():
                yield term
                yield from reads_of(term.index, term.shift)
            case Lookup():
                yield from reads_of(term.index)
            case Apply():
                yield from reads_of(*term.arguments)
            case Stack():
                yield from reads_of(term.first, term.rest)


def changed_read(read: Read, change: Callable[[Read], Read]) -> Read:
    index, shift = (own and changed_read(own, change) for own in (read.index, read.shift))
    return change(replace(read, index=index, shift=shift))


def changed(term: Term, change: Callable[[Read], Read]) -> Term:
    """With each of its reads changed."""
    match term:
        case Read():
            return changed_read(term, change)
        case Lookup():
            return replace(term, index=changed_read(term.index, change))
        case Apply():
            return replace(term, arguments=tuple(changed(own, change) for own in term.arguments))
        case Stack():
            first, rest = (changed_read(own, change) for own in (term.first, term.rest))
            return Stack(term.rows, first, rest)
    return term


class Scheme(Attrs, frozen=True):
    matrix: tuple[int, int]
    """Its output channels and its input channels."""
    name: str
    """Of the codes' type, for the report."""
    codes: Read | Lookup | Stack
    zero: Term = Number(0)
    scale: Term = Number(1)
    offset: Term = Number(0)
    host_kernel: HostKernel | None = None
    """The one op by which the host multiplies by it. With none, the host makes a dense copy."""
    allows_int8: bool = False
    """Whether that op may round the activation to int8, with a scale for each group."""

    @property
    def terms(self) -> dict[str, Term]:
        return {"codes": self.codes, "zero": self.zero, "scale": self.scale, "offset": self.offset}

    @property
    def formula(self) -> Term:
        centred = apply("sub", self.codes, self.zero)
        return apply("add", apply("mul", centred, self.scale), self.offset)

    @property
    def reads(self) -> list[Read]:
        """That of the codes is first."""
        return [self.stored_codes, *(r for r in reads_of(self.formula) if r != self.stored_codes)]

    @property
    def parts(self) -> list[str]:
        return [*dict.fromkeys(read.part for read in self.reads)]

    @property
    def stored_codes(self) -> Read:
        """Without any table that they index. Of a stack, the first."""
        codes = self.codes.first if isinstance(self.codes, Stack) else self.codes
        return codes.index if is_table(codes) else codes  # type: ignore[return-value]

    @property
    def group(self) -> int:
        """How many neighbouring input channels always share their zero, scale and offset."""
        reads = reads_of(self.zero, self.scale, self.offset)
        return math.gcd(*(_group(read, self.matrix) for read in reads)) or self.matrix[1]

    def times(self, factor: Term, divides: bool = False) -> Scheme:
        function: Literal["div", "mul"] = "div" if divides else "mul"
        offset = self.offset if self.offset == Number(0) else apply(function, self.offset, factor)
        return replace(self, scale=apply(function, self.scale, factor), offset=offset)

    def changed(self, change: Callable[[Read], Read]) -> Scheme:
        return replace(self, **{name: changed(term, change) for name, term in self.terms.items()})

    def rows(self, channels: Sequence[int]) -> Scheme | None:
        """Some of the output channels, over the same tensors."""

        def cut(read: Read) -> Read:
            places = positions(read.axes[0], self.matrix[0])[np.asarray(channels)]
            if (digits := digits_of(places)) is None:
                raise LookupError
            return replace(read, axes=(digits, read.axes[1]), start=read.start + int(places[0]))

        if isinstance(self.codes, Stack) or not channels:
            return None
        try:
            return replace(self.changed(cut), matrix=(len(channels), self.matrix[1]))
        except LookupError:
            return None

    def matrix_of(self, read: Read) -> tuple[int, int]:
        """The indices that one of its reads is given."""
        if isinstance(stack := self.codes, Stack) and read in (stack.first, stack.rest):
            rows = stack.rows if read == stack.first else self.matrix[0] - stack.rows
            return rows, self.matrix[1]
        return self.matrix

    def span(self, read: Read) -> tuple[int, int]:
        """The first and the last element that one of its reads may take."""
        return _span(read, self.matrix_of(read))


def in_rows(
    matrix: tuple[int, int], dtype: str, bits: int, block: tuple[int, int], zero: float | None
) -> Scheme:
    """The usual layout: rows of codes, lowest bits first, and a scale for each block.

    With no `zero`, that is a tensor like the scale.
    """
    (outputs, inputs), width = matrix, ELEMENT_TYPES[dtype].bits
    each = width // bits
    codes = Read("weight", (((outputs, ceil_div(inputs, each) * each),), ((inputs, 1),)))
    if each > 1:
        codes = replace(codes, repeat=each, bits=bits, shifts=tuple(range(0, width, bits)))
    rows, cols = map(ceil_div, matrix, block)
    axes = ((block[0], 0), (rows, cols)), ((block[1], 0), (cols, 1))
    scale = Read("scale", tuple(map(simplified, axes, matrix)))
    centre = replace(scale, part="zero") if zero is None else Number(zero)
    return Scheme(matrix, name_of(codes, dtype), codes, centre, scale)


def name_of(codes: Read | Lookup | Stack, dtype: str) -> str:
    """`dtype` is that of the tensor which holds them."""
    bits = max(read.bits for read in reads_of(codes))
    if isinstance(codes, Lookup) and codes.values in _TABLE_NAMES:
        return _TABLE_NAMES[codes.values]
    if is_table(codes):
        return f"{bits or 8}-bit table"
    return f"int{bits}" if bits else f"fp8 {dtype}" if dtype in FP8_DTYPES else dtype


def is_table(term: Term) -> TypeGuard[Read | Lookup]:
    """Whether its index alone picks the value."""
    if isinstance(term, Read):
        return bool(term.index) and not any(map(varies, term.axes))
    return isinstance(term, Lookup)


def elements_read(read: Read) -> float:
    digits = (*(digit for axis in read.axes for digit in axis), read.index_digit)
    return math.prod(size for size, stride in digits if stride) / read.repeat


@functools.lru_cache(maxsize=1024)
def _group(read: Read, matrix: tuple[int, int]) -> int:
    """0 if it is the same throughout a row."""
    places = positions(read.axes[1], matrix[1])
    if read.repeat > 1 and not read.bits:
        # A block of the flat matrix may run on from one row into the next.
        starts = read.start + positions(read.axes[0], matrix[0])
        places = places // math.gcd(read.repeat, read.index_digit[1], int(np.gcd.reduce(starts)))
    return int(np.gcd.reduce(np.flatnonzero(np.diff(places)) + 1))


@functools.lru_cache(maxsize=1024)
def _span(read: Read, matrix: tuple[int, int]) -> tuple[int, int]:
    size, stride = read.index_digit
    parts = [*map(positions, read.axes, matrix), np.array([0, (size - 1) * stride])]
    first, last = (read.start + sum(int(end(p)) for p in parts) for end in (np.min, np.max))
    return first // read.repeat, last // read.repeat
