"""Shares out a budget of accumulators, be they vector registers or tiles of a matrix unit.

Each pair of a token subtile and a channel tile holds one for a whole contraction. A group of
channel tiles is finished before the next starts, and loads only its own weights: each is read once.
"""

from __future__ import annotations


def group_width(budget: int, subtiles: int) -> int:
    """How many channel tiles fit beside each other."""
    return max(1, budget // subtiles)


def group_sizes(tiles: int, width: int) -> list[int]:
    """Consecutive groups of `width` channel tiles. The last may be shorter."""
    return [width] * (tiles // width) + ([tiles % width] if tiles % width else [])
