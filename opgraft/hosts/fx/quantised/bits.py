"""Follows integers through shifts and masks, so any spelling ends as the bits that it takes."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Unread(Exception):
    """The weight is quantised in a way that we do not follow. The message says how, to the user."""


class Field(NamedTuple):
    """`((((element >> shift) + add) % 2**bits) << up) + plus`.

    It is right modulo the width of its tensor's type. Only `wrapped` gives the very number.
    """

    shift: int
    bits: int
    add: int = 0
    up: int = 0
    plus: int = 0

    @classmethod
    def whole(cls, dtype: torch.dtype) -> Field:
        info = torch.iinfo(dtype)
        return cls(0, info.bits, add=-info.min, plus=info.min)

    @property
    def bounds(self) -> tuple[int, int]:
        return self.plus, self.plus + ((1 << self.bits) - 1 << self.up)

    def wrapped(self, dtype: torch.dtype) -> Field:
        info, (least, most) = torch.iinfo(dtype), self.bounds
        if info.min <= least and most <= info.max:
            return self
        if self.up + self.bits < info.bits:
            raise Unread(f"its codes may wrap around in {str(dtype).removeprefix('torch.')}")
        return self.added(-info.min).low_bits(info.bits).added(info.min)

    def added(self, number: int) -> Field:
        return self._replace(plus=self.plus + number)

    def shifted_left(self, count: int) -> Field:
        return self._replace(up=self.up + count, plus=self.plus << count)

    def shifted_right(self, count: int) -> Field:
        dropped = max(count - self.up, 0)
        if self.plus % (1 << count) or self.add % (1 << dropped) or dropped >= self.bits:
            raise Unread("a shift of its codes drops a carry")
        shift, bits, add = self.shift + dropped, self.bits - dropped, self.add >> dropped
        return Field(shift, bits, add, self.up + dropped - count, self.plus >> count)

    def low_bits(self, count: int) -> Field:
        least, most = self.bounds
        if least >= 0 and most < 1 << count:
            return self
        bits = count - self.up
        if not 0 < bits <= self.bits or self.plus % (1 << self.up):
            raise Unread("a mask of its codes takes more than one field of bits")
        return Field(self.shift, bits, (self.add + (self.plus >> self.up)) % (1 << bits), self.up)

    def masked(self, mask: int) -> Field:
        below = (mask & -mask).bit_length() - 1
        if mask <= 0 or (mask >> below) & ((mask >> below) + 1):
            raise Unread(f"the mask {mask:#x} of its codes is no run of bits")
        return self.low_bits(mask.bit_length()).shifted_right(below).shifted_left(below)

    def flipped(self, mask: int) -> Field:
        """By an exclusive or. On the highest bit, that is an addition."""
        if self.up or self.plus or mask != 1 << self.bits - 1:
            raise Unread("an exclusive or changes more of its codes than their sign")
        return self._replace(add=(self.add + mask) % (2 * mask))

    def lowered_from(self, least: int, by: int) -> Field:
        """`where(value >= least, value - by, value)`, as two's complement is often written."""
        if self.up or by != 1 << self.bits or not 0 <= least - self.plus <= by:
            raise Unread("a comparison of its codes does more than give them a sign")
        turn = by - (least - self.plus)
        return self._replace(add=(self.add + turn) % by, plus=self.plus - turn)
