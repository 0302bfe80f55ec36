"""Tiles for the kernel that takes a router's weight as one or two terms, on matrix units."""

from __future__ import annotations

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import MATRIX_TILE
from opgraft.declarations.linear.triton import SplitTerms
from opgraft.declarations.problem import Problem
from opgraft.ir.fused.linear import RouterAttrs
from opgraft.lowering.limits import group_width, warps_within
from opgraft.lowering.linear import gpu
from opgraft.lowering.linear.weight import weight_of
from opgraft.targets.schema import GpuTarget

MOST_TOKENS = 16384
"""More get the kernel for this many."""
_WIDEST = 64
_MOST_STAGES = 3
"""So that two workgroups share a unit: one splits weights while the other multiplies."""
_ONE_EACH = 1.25
"""Up to this many workgroups for each unit still count as one."""
_LEAST_STEPS = 2
"""In one slice of a split row. Fewer would not repay the slice's partial sums."""


def can_run(problem: Problem[RouterAttrs], target: GpuTarget) -> bool:
    x, weight = (problem.operands[name].dtype for name in ("x", "weight"))
    has_units = target.limits.matrix_units and (target.limits.tf32 or x in ("bf16", weight))
    return has_units and (weight != "fp32" or problem.may_approximate)


def kernel(problem: Problem[RouterAttrs], target: GpuTarget, tokens: int) -> SplitTerms:
    limits, preferences, weight = target.limits, target.preferences, weight_of(problem)
    warps = warps_within(preferences.warps, limits)
    budget = warps * limits.lanes * preferences.matrix_values_per_thread // _count(problem)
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
    return tiled(problem, target, (rows, channels), block_k, split_k, stages, warps)


def _split_first(
    problem: Problem[RouterAttrs], target: GpuTarget, tile: tuple[int, int], warps: int
) -> SplitTerms:
    """With many token tiles, a launch that splits the weight once is cheaper than each doing it."""
    step_bytes, room = 2 * tile[0] + 4 * tile[1], target.limits.shared_bytes
    longest = min(room / target.preferences.stages / step_bytes, weight_of(problem).in_features)
    block_k = max(power_of_two_at_most(longest), MATRIX_TILE)
    stages = max(min(target.preferences.stages, room // (block_k * step_bytes)), 1)
    unsplit = tiled(problem, target, tile, block_k, 1, stages, warps)
    return replace(unsplit, split_first=not problem.attrs.presplit)


def _count(problem: Problem[RouterAttrs]) -> int:
    return 1 if problem.operands["weight"].dtype in (problem.operands["x"].dtype, "bf16") else 2


def tiled(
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
        terms=_count(problem),
        dependent_launch=target.limits.dependent_launch,
    )
