"""Plans `fused.router`: as a linear layer for few tokens, and on matrix units for many."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import MATRIX_TILE
from opgraft.declarations.kernel import Kernel
from opgraft.declarations.linear.triton import Gemm, SplitTerms
from opgraft.declarations.problem import Problem
from opgraft.ir.fused.linear import RouterAttrs
from opgraft.lowering import linear
from opgraft.lowering.linear import gpu
from opgraft.lowering.linear.weight import Stacked, unknown_gain, weight_of
from opgraft.lowering.plan import (
    Plan,
    at_each_count,
    by_tokens,
    cost_benefit,
    group_width,
    warps_within,
)
from opgraft.targets.schema import CpuTarget, GpuTarget
from opgraft.targets.schema.gpu import RouterPolicies

_MOST_TOKENS = 16384
"""More get the kernel for this many."""
_WIDEST = 64
_MOST_STAGES = 3
"""So that two workgroups share a unit: one splits weights while the other multiplies."""
_ONE_EACH = 1.25
"""Up to this many workgroups for each unit still count as one."""
_LEAST_STEPS = 2
"""In one slice of a split row. Fewer would not repay the slice's partial sums."""


def plan(problem: Problem[RouterAttrs], target: CpuTarget | GpuTarget) -> Plan:
    if not isinstance(target, GpuTarget) or not _can_split(problem, target):
        return linear.plan(problem, target)
    x, weight, rule = problem.operands["x"], weight_of(problem), target.preferences.router.policies
    mismatch = _outside_policies(problem, weight, rule) if rule else None
    if rule and not mismatch:
        return _by_policy(problem, weight, rule, target)

    schedule = by_tokens(problem, partial(_kernel, problem, target), _MOST_TOKENS)
    if reason := mismatch or unknown_gain(problem):
        return Plan(schedule, False, reason)
    activations = (problem.tokens or 0) * weight.in_features * x.element_bytes
    megabytes = (weight.out_features * weight.row_bytes + activations) / 1e6
    saved_us = megabytes * target.preferences.router.saved_us_per_mb
    return cost_benefit(
        schedule, saved_us, f"{megabytes:.3g} MB of operands", problem.call_overhead_us
    )


def _kernel(problem: Problem[RouterAttrs], target: GpuTarget, tokens: int) -> Kernel:
    weight = weight_of(problem)
    if tokens <= target.preferences.router.vector_tokens and weight.k_contiguous:
        return gpu.gemv(weight, target, tokens)
    return _on_matrix_units(problem, target, tokens)


def alternatives(
    problem: Problem[RouterAttrs], target: CpuTarget | GpuTarget, tokens: int
) -> list[Kernel]:
    found = [k for k in linear.alternatives(problem, target, tokens) if not isinstance(k, Gemm)]
    if isinstance(target, GpuTarget) and _can_split(problem, target):
        rounded = min(power_of_two_at_least(tokens), _MOST_TOKENS)
        found.append(_on_matrix_units(problem, target, rounded))
    return found


def _can_split(problem: Problem[RouterAttrs], target: GpuTarget) -> bool:
    x, weight = (problem.operands[name].dtype for name in ("x", "weight"))
    has_units = target.limits.matrix_units and (target.limits.tf32 or x in ("bf16", weight))
    return has_units and (weight != "fp32" or problem.may_approximate)


def _on_matrix_units(problem: Problem[RouterAttrs], target: GpuTarget, tokens: int) -> SplitTerms:
    limits, preferences, weight = target.limits, target.preferences, weight_of(problem)
    warps = warps_within(preferences.warps, limits)
    budget = warps * limits.lanes * preferences.matrix_values_per_thread // _term_count(problem)
    channels = min(max(power_of_two_at_least(weight.out_features), MATRIX_TILE), _WIDEST)
    tallest = power_of_two_at_most(group_width(budget, channels))
    rows = max(min(tokens, tallest, 2 * _WIDEST), MATRIX_TILE)
    across = ceil_div(weight.out_features, channels)
    fills_half = 2 * ceil_div(tokens, _WIDEST) * across >= limits.compute_units
    if fills_half and [problem.operands[n].dtype for n in ("x", "weight")] == ["bf16", "fp32"]:
        one_wave = ceil_div(tokens, _WIDEST) * across <= limits.compute_units
        tile = min(rows, _WIDEST) if one_wave else rows, channels
        return _split_first(problem, target, tile, warps)
    block_k, stages = gpu.pipeline(2 * rows + weight.bytes_of(channels), weight.in_features, target)

    tiles = ceil_div(tokens, rows) * across
    steps = ceil_div(weight.in_features, block_k)
    wanted = ceil_div(limits.compute_units, tiles)
    # Well past one workgroup for each unit, two for each take no longer.
    if wanted * tiles > _ONE_EACH * limits.compute_units:
        wanted = 2 * limits.compute_units // tiles
    split_k = gpu.even_split(steps, max(min(wanted, steps // _LEAST_STEPS), 1))
    stages = min(stages, _MOST_STAGES)
    return _split_terms(problem, target, (rows, channels), block_k, split_k, stages, warps)


def _split_first(
    problem: Problem[RouterAttrs], target: GpuTarget, tile: tuple[int, int], warps: int
) -> SplitTerms:
    """With many token tiles, a launch that splits the weight once is cheaper than each doing it."""
    step_bytes, room = 2 * tile[0] + 4 * tile[1], target.limits.shared_bytes
    longest = min(room / target.preferences.stages / step_bytes, weight_of(problem).in_features)
    block_k = max(power_of_two_at_most(longest), MATRIX_TILE)
    stages = max(min(target.preferences.stages, room // (block_k * step_bytes)), 1)
    unsplit = _split_terms(problem, target, tile, block_k, 1, stages, warps)
    return replace(unsplit, split_first=not problem.attrs.presplit)


def _term_count(problem: Problem[RouterAttrs]) -> int:
    return 1 if problem.operands["weight"].dtype in (problem.operands["x"].dtype, "bf16") else 2


def _split_terms(
    problem: Problem[RouterAttrs],
    target: GpuTarget,
    tile: tuple[int, int],
    block_k: int,
    split_k: int,
    stages: int,
    warps: int,
) -> SplitTerms:
    # bf16 terms hold a bf16 activation exactly. An fp16 one needs tf32's longer significand.
    term = "bf16" if problem.operands["x"].dtype == "bf16" else "tf32"
    splits = problem.operands["weight"].dtype == "fp32"
    return SplitTerms(
        tile,
        f"the weight is split into two {term} terms" if splits else "",
        block_k=block_k,
        split_k=split_k,
        stages=stages,
        warps=warps,
        terms=_term_count(problem),
        dependent_launch=target.limits.dependent_launch,
    )


class _Policy(NamedTuple):
    """One of a descriptor's three tile heights, and how it splits k to fill the device."""

    name: str
    tile_tokens: int
    split_k: int


def _outside_policies(
    problem: Problem[RouterAttrs], weight: Stacked, rule: RouterPolicies
) -> str | None:
    if [problem.operands[name].dtype for name in ("x", "weight")] != ["bf16", "fp32"]:
        return "the tile policies take a bf16 activation and an fp32 weight"
    if weight.out_features % rule.channel_multiple:
        return f"the tile policies need a multiple of {rule.channel_multiple} output channels"
    return None


def _by_policy(
    problem: Problem[RouterAttrs], weight: Stacked, rule: RouterPolicies, target: GpuTarget
) -> Plan:
    limits, cores = target.limits, target.limits.compute_units

    def kernel(tokens: int) -> SplitTerms:
        _, rows, split_k = _choose(tokens, weight, rule, cores)
        subgroups = ceil_div(rows, rule.subgroup_tokens) * (rule.channels / rule.subgroup_channels)
        stage_bytes = rule.depth * (2 * rows + weight.bytes_of(rule.channels))
        stages = max(min(rule.stages, limits.shared_bytes // stage_bytes), 1)
        tile, warps = (rows, rule.channels), warps_within(subgroups, limits)
        return _split_terms(problem, target, tile, rule.depth, split_k, stages, warps)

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
