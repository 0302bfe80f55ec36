"""A router's three tile policies, and how each splits the input channels to fill the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from opgraft.common.rounding import ceil_div
from opgraft.declarations.linear.triton import SplitTerms
from opgraft.declarations.problem import Problem
from opgraft.ir.fused.linear import RouterAttrs
from opgraft.lowering.limits import warps_within
from opgraft.lowering.linear.weight import Stacked, unknown_gain
from opgraft.lowering.plan import Plan, at_each_count
from opgraft.lowering.router import terms
from opgraft.targets.schema import GpuTarget
from opgraft.targets.schema.gpu import RouterPolicies


class _Policy(NamedTuple):
    name: str
    tile_tokens: int
    split_k: int


def mismatch(problem: Problem[RouterAttrs], weight: Stacked, rule: RouterPolicies) -> str | None:
    if [problem.operands[name].dtype for name in ("x", "weight")] != ["bf16", "fp32"]:
        return "the tile policies take a bf16 activation and an fp32 weight"
    if weight.out_features % rule.channel_multiple:
        return f"the tile policies need a multiple of {rule.channel_multiple} output channels"
    return None


def plan(
    problem: Problem[RouterAttrs], weight: Stacked, rule: RouterPolicies, target: GpuTarget
) -> Plan:
    limits, cores = target.limits, target.limits.compute_units

    def kernel(tokens: int) -> SplitTerms:
        _, rows, split_k = _choose(tokens, weight, rule, cores)
        subgroups = ceil_div(rows, rule.subgroup_tokens) * (rule.channels / rule.subgroup_channels)
        stage_bytes = rule.depth * (2 * rows + weight.bytes_of(rule.channels))
        stages = max(min(rule.stages, limits.shared_bytes // stage_bytes), 1)
        tile, warps = (rows, rule.channels), warps_within(subgroups, limits)
        return terms.tiled(problem, target, tile, rule.depth, split_k, stages, warps)

    schedule = at_each_count(problem, kernel, _bounds(weight, rule, cores))
    if reason := unknown_gain(problem):
        return Plan(schedule, False, reason)
    name, _, split_k = _choose(problem.tokens or 1, weight, rule, cores)
    split = f"with the input channels split {split_k} ways" if split_k > 1 else "with no split"
    reason = f"the {name} tile policy, {split}, for {cores} compute units"
    return Plan(schedule, True, reason, rule=f"{name} tile policy")


def _choose(tokens: int, weight: Stacked, rule: RouterPolicies, cores: int) -> _Policy:
    def tiles(height: int) -> int:
        return ceil_div(tokens, height) * ceil_div(weight.out_features, rule.channels)

    def splits(height: int) -> list[int]:
        """Equal slices of whole steps, and at most two workgroups for each core."""
        counts = range(2, 2 * cores // tiles(height) + 1)
        return [count for count in counts if weight.in_features % (rule.depth * count) == 0]

    half, medium, small = ceil_div(cores, 2), rule.medium_tokens, rule.small_tokens
    if tiles(rule.default_tokens) >= half:
        return _Policy("default", rule.default_tokens, 1)
    if tiles(medium) >= half or (tokens >= rule.default_tokens and tokens % medium == 0):
        return _Policy("medium", medium, _best_net(tiles(medium), splits(medium), cores))
    return _Policy("small", small, _least_filling(tiles(small), splits(small), cores))


def _bounds(weight: Stacked, rule: RouterPolicies, cores: int) -> Iterator[int]:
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
