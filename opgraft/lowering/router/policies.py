"""A router's three tile policies, and how each splits the input channels to fill the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from opgraft.lowering.descriptor.gpu import RouterPolicies
from opgraft.lowering.linear.weight import Weight
from opgraft.lowering.problem import ceil_div


class Policy(NamedTuple):
    name: str
    tile_tokens: int
    split_k: int


def choose(tokens: int, weight: Weight, rule: RouterPolicies, cores: int) -> Policy:
    def tiles(height: int) -> int:
        return ceil_div(tokens, height) * ceil_div(weight.out_features, rule.channels)

    def splits(height: int) -> list[int]:
        """Equal slices of whole steps, and at most two workgroups for each core."""
        counts = range(2, 2 * cores // tiles(height) + 1)
        return [count for count in counts if weight.in_features % (rule.depth * count) == 0]

    half, medium, small = ceil_div(cores, 2), rule.medium_tokens, rule.small_tokens
    if tiles(rule.default_tokens) >= half:
        return Policy("default", rule.default_tokens, 1)
    if tiles(medium) >= half or (tokens >= rule.default_tokens and tokens % medium == 0):
        return Policy("medium", medium, _best_net(tiles(medium), splits(medium), cores))
    return Policy("small", small, _least_filling(tiles(small), splits(small), cores))


def bounds(weight: Weight, rule: RouterPolicies, cores: int) -> Iterator[int]:
    """The token counts after which the choice can change. It is not monotonic in them."""
    across = ceil_div(weight.out_features, rule.channels)
    last = rule.default_tokens * ceil_div(ceil_div(cores, 2), across)
    for count in range(rule.small_tokens, last + 1, rule.small_tokens):
        yield from (count - 1, count)


def _least_filling(tiles: int, splits: list[int], cores: int) -> int:
    return next((count for count in splits if tiles * count >= cores), max(splits, default=1))


def _best_net(tiles: int, splits: list[int], cores: int) -> int:
    def gain(count: int) -> int:
        """The cores that it puts to work, less the workgroups that must then wait."""
        return min(tiles * count, cores) - tiles - max(tiles * count - cores, 0)

    return max((count for count in splits if gain(count) > 0), key=gain, default=1)
