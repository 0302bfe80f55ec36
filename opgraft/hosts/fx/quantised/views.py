"""What views and concatenations do to the places that a term reads. Here it has any rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from opgraft.hosts.fx.quantised.bits import Unread
from opgraft.ir.digits import Digits, digits_of, extent, position, scaled, simplified, split
from opgraft.ir.quantisation import Apply, Lookup, Read, Term

Shape = Sequence[int]
_LONGEST_LISTED = 1 << 20


def whole(part: str, shape: Shape) -> Read:
    strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Read(part, tuple(simplified([d], d[0]) for d in zip(shape, strides, strict=True)))


def permuted(read: Read, axes: Sequence[int]) -> Read:
    return replace(read, axes=tuple(read.axes[axis] for axis in axes))


def broadcast(read: Read, shape: Shape) -> Read:
    axes = zip(((),) * (len(shape) - len(read.axes)) + read.axes, shape, strict=True)
    return replace(read, axes=tuple(digits or simplified([(n, 0)], n) for digits, n in axes))


def reshaped(read: Read, old: Shape, new: Shape) -> Read:
    """Axes are regrouped from the last on. One that stays as it is may be ragged."""
    sources, axes = [*zip(read.axes, old, strict=True)], list[Digits]()
    pending: Digits = ()
    for size in reversed(new):
        while extent(pending) % size:
            digits, count = sources.pop()
            if not pending and count == size:
                pending = (*digits, (0, 0))  # Marks it as whole.
                break
            if extent(digits) != count:
                raise Unread("it reshapes an axis whose last group is short")
            pending = simplified((*pending, *digits), extent(pending) * count)
        if pending[-1:] == ((0, 0),):
            parts: tuple[Digits, Digits] | None = pending[:-1], ()
        elif not (parts := split(pending, size)):
            return _across_rows(read, old, new)
        assert parts
        axes.append(parts[0])
        pending = parts[1]
    return replace(read, axes=tuple(reversed(axes)))


def _across_rows(read: Read, old: Shape, new: Shape) -> Read:
    """Blocks of a flat tensor, which need not end where a row does."""
    flat = simplified((d for digits in reversed(read.axes) for d in digits), math.prod(old))
    is_exact = [*map(extent, read.axes)][1:] == [*old][1:]
    if [stride for _, stride in flat] != [0, 1] or read.repeat > 1 or read.index or not is_exact:
        raise Unread("a reshape cuts across its groups or its packed codes")
    block, axes = flat[0][0], whole("", new).axes
    shifts = read.shifts * block
    return replace(read, axes=axes, start=read.start * block, repeat=block, shifts=shifts)


def taken(read: Read, axis: int, indices: Sequence[int]) -> Read:
    digits, start, count = read.axes[axis], 0, len(indices)
    found: Digits | None = None
    if isinstance(indices, range) and (indices.start, indices.step) == (0, 1):
        found = digits
    elif isinstance(indices, range) and len(digits) == 1:
        found, start = ((count, digits[0][1] * indices.step),), digits[0][1] * indices.start
    elif count <= _LONGEST_LISTED:
        places = position(digits, np.asarray(indices, np.int64))
        found, start = digits_of(places), int(places[0])
    if found is None:
        raise Unread("it takes its codes or scales in an irregular order")
    axes = (*read.axes[:axis], simplified(found, count), *read.axes[axis + 1 :])
    return replace(read, axes=axes, start=read.start + start)


def gathered(read: Read, axis: int, size: int, index: Read) -> Read:
    """`index` already has the result's axes."""
    if read.index or read.shift or len(read.axes[axis]) > 1:
        raise Unread("it indexes a tensor that is itself indexed or regrouped")
    count = len(index.axes) - len(read.axes) + 1
    repeated = (simplified([(extent(d), 0)], extent(d)) for d in index.axes[axis : axis + count])
    stride = read.axes[axis][0][1] if read.axes[axis] else 0
    axes = (*read.axes[:axis], *repeated, *read.axes[axis + 1 :])
    return replace(read, axes=axes, index=index, index_digit=(size, stride))


class Joiner:
    """Pieces of one size, one after another along an axis, or else element by element in turns."""

    def __init__(self, axis: int, size: int, in_turns: bool) -> None:
        self.axis, self.size, self.in_turns = axis, size, in_turns

    def terms(self, terms: Sequence[Any]) -> Term:
        first = terms[0]
        if any(type(term) is not type(first) for term in terms):
            raise _differ()
        match first:
            case Read():
                bare = [replace(term, shifts=()) for term in terms]
                read, shifts = self.reads(bare, [term.shifts for term in terms])
                return replace(read, shifts=shifts)
            case Lookup() if all(term.values == first.values for term in terms):
                return replace(first, index=self.terms([term.index for term in terms]))
            case Apply() if all(term.function == first.function for term in terms):
                columns = zip(*(term.arguments for term in terms), strict=True)
                return replace(first, arguments=tuple(map(self.terms, columns)))
        if any(term != first for term in terms):
            raise _differ()
        return first  # type: ignore[no-any-return]

    def reads(self, reads: Sequence[Read], slots: Sequence[Any]) -> tuple[Read, tuple[Any, ...]]:
        """`slots` has, for each piece, which bits it takes at each `position % repeat`."""
        read, count, own = reads[0], len(reads), tuple(slots[0])
        if len({replace(other, start=0, index=None, shift=None) for other in reads}) > 1:
            raise _differ()
        stride = reads[min(1, count - 1)].start - read.start
        if any(other.start != read.start + at * stride for at, other in enumerate(reads)):
            raise _differ()
        if any(other != own for other in slots):
            own = tuple(slot for pieces in zip(*slots, strict=True) for slot in pieces)
            stride = stride * count + 1
            read = replace(
                read,
                axes=tuple(scaled(digits, count) for digits in read.axes),
                start=read.start * count,
                repeat=read.repeat * count,
                index_digit=(read.index_digit[0], read.index_digit[1] * count),
            )
        digits, piece = read.axes[self.axis], (count, stride)
        if extent(digits) != self.size and not self.in_turns:
            raise Unread("it concatenates pieces whose last group is short")
        joined = (piece, *digits) if self.in_turns else (*digits, piece)
        axes = [*read.axes]
        axes[self.axis] = simplified(joined, count * self.size)
        inner = {name: [getattr(other, name) for other in reads] for name in ("index", "shift")}
        children = {name: self.terms(terms) for name, terms in inner.items() if any(terms)}
        return replace(read, axes=tuple(axes), **children), own


def _differ() -> Unread:
    return Unread("it is put together from pieces that are stored or scaled in different ways")
