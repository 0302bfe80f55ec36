"""Index maps as mixed-radix digits, the way CuTe writes a layout. Packed tiles need no more."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opgraft.common.rounding import ceil_div

Digits = tuple[tuple[int, int], ...]
"""The size and the stride of each digit of an index, the least significant first.

The last may count past the end of its axis. A stride of 0 repeats.
"""
Positions = NDArray[np.int64]


def position(digits: Digits, index: Any) -> Any:
    """`index` is an integer or an array of them."""
    total = index * 0
    for size, stride in digits:
        total, index = total + index % size * stride, index // size
    return total


def positions(digits: Digits, count: int) -> Positions:
    return np.asarray(position(digits, np.arange(count)), np.int64)


def digits_of(places: Positions) -> Digits | None:
    """Those that give `places - places[0]`, if any do."""
    whole = rest = places - places[0]
    digits: list[tuple[int, int]] = []
    while len(rest) > 1:
        breaks = np.flatnonzero(rest != np.arange(len(rest)) * rest[1])
        size = int(breaks[0]) if len(breaks) else len(rest)
        digits.append((size, int(rest[1])))
        rest = rest[::size]
    return tuple(digits) if np.array_equal(positions(tuple(digits), len(whole)), whole) else None


def simplified(digits: Iterable[tuple[int, int]], count: int) -> Digits:
    """The fewest that map the first `count` indices alike."""
    kept: list[tuple[int, int]] = []
    for size, stride in digits:
        if (size := min(size, count)) > 1:
            continues = kept and stride == math.prod(kept[-1])
            kept.append((kept[-1][0] * size, kept.pop()[1]) if continues else (size, stride))
        count = ceil_div(count, size)
    return tuple(kept)


def extent(digits: Digits) -> int:
    return math.prod(size for size, _ in digits)


def split(digits: Digits, count: int) -> tuple[Digits, Digits] | None:
    """The digits of `index % count` and of `index // count`, unless a digit straddles them."""
    for at, (size, stride) in enumerate(digits):
        if count == 1:
            return digits[:at], digits[at:]
        if count % size:
            if size % count:
                return None
            low, high = (count, stride), (size // count, stride * count)
            return (*digits[:at], low), (high, *digits[at + 1 :])
        count //= size
    return (digits, ()) if count == 1 else None


def scaled(digits: Digits, factor: int) -> Digits:
    return tuple((size, stride * factor) for size, stride in digits)


def varies(digits: Digits) -> bool:
    return any(stride for _, stride in digits)


def bit_strides(digits: Digits) -> list[int]:
    """The stride of each of the lowest bits of an index, as far as the map adds them up."""
    strides: list[int] = []
    for at, (size, stride) in enumerate(digits):
        is_last = at == len(digits) - 1
        bits = (size - 1).bit_length() if is_last else (size & -size).bit_length() - 1
        strides += (stride << bit for bit in range(bits))
        if size != 1 << bits:
            break
    return strides
