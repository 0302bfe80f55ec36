"""The terms of a quantised weight's formula, at any output and input channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from opgraft.declarations.views import Matrix
from opgraft.ir import quantisation
from opgraft.ir.digits import Digits, extent
from opgraft.ir.quantisation import Apply, Lookup, Number, Read, Scheme, Stack
from opgraft.kernels.triton.common import round_as
from opgraft.kernels.triton.warps import load_one


@dataclass(frozen=True)
class Axis:
    """The digits that move the position. A size of 0 is that of the last."""

    divisors: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    is_wide: bool
    """Whether positions need 64 bits."""

    @classmethod
    def of(cls, digits: Digits, is_wide: bool) -> "Axis":
        kept = [at for at, (_, stride) in enumerate(digits) if stride]
        sizes = tuple(digits[at][0] * (at + 1 < len(digits)) for at in kept)
        strides = tuple(digits[at][1] for at in kept)
        return cls(tuple(extent(digits[:at]) for at in kept), sizes, strides, is_wide)


@dataclass(frozen=True)
class Term:
    """One of `ir.quantisation`, with each part's place among the pointers, and its strides."""

    kind: str
    first: "Term | None" = None
    second: "Term | None" = None
    """The arguments. Those of a read are its index and its shift."""
    values: tuple[float, ...] = ()
    part: int = 0
    dtype: str = ""
    rows: Axis | None = None
    cols: Axis | None = None
    start: int = 0
    repeat: int = 1
    bits: int = 0
    add: int = 0
    shifts: tuple[int, ...] = ()
    index_digit: tuple[int, int] = (1, 0)
    storage: tuple[int, ...] = ()
    """Its columns and its two strides."""
    in_warp: bool = False
    """Whether its tensors have one element for each thread, as those of warps.py do."""


def resolved(
    term: quantisation.Term, scheme: Scheme, stored: Sequence[Matrix], in_warp: bool = False
) -> Term:
    def inner(*terms: quantisation.Term | None) -> list[Term | None]:
        return [None if own is None else resolved(own, scheme, stored, in_warp) for own in terms]

    match term:
        case Number():
            return Term("number", values=(term.value,))
        case Lookup():
            return Term("lookup", resolved(term.index, scheme, stored, in_warp), values=term.values)
        case Apply():
            first, second, *_ = inner(*term.arguments, None)
            return Term(term.function, first, second)
        case Stack():
            first, second = inner(term.first, term.rest)
            return Term("stack", first, second, start=term.rows)
    assert isinstance(term, Read)
    own = stored[part := scheme.parts.index(term.part)]
    span = max(
        own.rows * own.row_stride + own.cols * own.col_stride, own.rows * own.cols * term.repeat
    )
    rows, cols = (Axis.of(digits, span >= 2**31) for digits in term.axes)
    index, shift = inner(term.index, term.shift)
    return Term(
        "read", index, shift, (), part, own.dtype, rows, cols, term.start, term.repeat, term.bits,
        term.add, term.shifts, term.index_digit, own.flat_strides, in_warp,
    )  # fmt: skip


@triton.jit
def position(index: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """A scalar 0 if the axis has no digit."""
    total = tl.zeros((), tl.int64 if axis.is_wide else tl.int32)
    for at in tl.static_range(len(axis.strides)):
        digit = index.to(tl.uint32) // axis.divisors[at]
        if axis.sizes[at]:
            digit %= axis.sizes[at]
        total = total + digit.to(total.dtype) * axis.strides[at]
    return total


@triton.jit
def _element(
    term: tl.constexpr, parts: tl.tuple, row: tl.tensor, col: tl.tensor, more: tl.tensor
) -> tl.tensor:
    """As it is stored, or the field of it. `more` is added to the position."""
    rows: tl.constexpr = term.rows
    cols: tl.constexpr = term.cols
    place = position(row, rows) + position(col, cols) + more + term.start
    place = place.to(tl.uint64 if rows.is_wide else tl.uint32)
    element = place // term.repeat
    offset = (
        element // term.storage[0] * term.storage[1] + element % term.storage[0] * term.storage[2]
    )
    pointers = parts[term.part] + offset.to(tl.int64)
    stored = load_one(pointers) if term.in_warp else tl.load(pointers)
    if term.bits:
        stored = stored.to(tl.int32)
        if term.second is not None:
            given: tl.constexpr = term.second
            stored = stored >> tl.minimum(_element(given, parts, row, col, 0).to(tl.uint32), 31).to(
                tl.int32
            )
        slot = place % term.repeat
        shift = tl.zeros_like(slot).to(tl.int32) + term.shifts[0]
        for at in tl.static_range(1, len(term.shifts)):
            shift = tl.where(slot == at, term.shifts[at], shift)
        stored = ((stored >> shift) + term.add) & ((1 << term.bits) - 1)
    return stored


@triton.jit
def widen_fp8(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From its byte, by way of fp16. Not every GPU that Triton compiles for has these types."""
    bits = stored.to(tl.int32) & 255
    if dtype == "e8m0":
        value = (bits << 23 | tl.where((bits == 0) | (bits == 255), 1 << 22, 0)).to(
            tl.float32, bitcast=True
        )
    elif dtype == "e5m2":
        value = (bits << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = tl.where(bits & 127 == 127, 0x7E00, (bits & 127) << 7 | (bits & 128) << 8)
        value = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return value


@triton.jit
def _read(term: tl.constexpr, parts: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    if term.first is None:
        stored = _element(term, parts, row, col, 0)
    else:
        index: tl.constexpr = term.first
        picks = _element(index, parts, row, col, 0).to(tl.int64)
        picks = tl.where(picks < 0, picks + term.index_digit[0], picks)
        valid = (picks >= 0) & (picks < term.index_digit[0])
        stored = _element(term, parts, row, col, tl.where(valid, picks, 0) * term.index_digit[1])
    dtype: tl.constexpr = term.dtype
    if dtype == "e4m3" or (dtype == "e5m2" or dtype == "e8m0"):
        value = widen_fp8(stored, dtype)
    else:
        value = stored.to(tl.float32)
    if term.first is not None:
        value = tl.where(valid, value, float("nan"))
    return value


@triton.jit
def looked_up(codes: tl.tensor, term: tl.constexpr) -> tl.tensor:
    value = tl.zeros_like(codes).to(tl.float32)
    for code in tl.static_range(len(term.values)):
        value = tl.where(codes == code, term.values[code], value)
    return value


@triton.jit
def evaluate(term: tl.constexpr, parts: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """In fp32. Both indices must exist. The result lacks the axes that it is the same along."""
    kind: tl.constexpr = term.kind
    first: tl.constexpr = term.first
    second: tl.constexpr = term.second
    if kind == "number":
        value = tl.full((), term.values[0], tl.float32)
    elif kind == "read":
        value = _read(term, parts, row, col)
    elif kind == "lookup":
        value = looked_up(_element(first, parts, row, col, 0), term)
    elif kind == "stack":
        above = _read(first, parts, tl.minimum(row, term.start - 1), col)
        value = tl.where(
            row < term.start, above, _read(second, parts, tl.maximum(row - term.start, 0), col)
        )
    elif kind == "exp2":
        exponent = evaluate(first, parts, row, col)  # The instruction flushes a subnormal result.
        value = tl.where(
            exponent < -64, tl.exp2(exponent + 64) * 5.421010862427522e-20, tl.exp2(exponent)
        )
    elif second is None:
        value = round_as(evaluate(first, parts, row, col), kind)
    else:
        lhs, rhs = evaluate(first, parts, row, col), evaluate(second, parts, row, col)
        if kind == "add":
            value = lhs + rhs
        elif kind == "sub":
            value = lhs - rhs
        elif kind == "mul":
            value = lhs * rhs
        else:
            value = lhs / rhs
    return value
