"""Sizes rounded to what tiles can have."""

from __future__ import annotations


def power_of_two_at_most(size: float) -> int:
    return 1 << (max(int(size), 1).bit_length() - 1)


def power_of_two_at_least(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)
