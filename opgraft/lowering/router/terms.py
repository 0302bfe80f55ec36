"""Tiles for the kernel that takes a router's weight as one or two terms, on matrix units."""

from __future__ import annotations

from opgraft.ir.fused.router import RouterAttrs
from opgraft.ir.schedule import Variant
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.linear import gpu
from opgraft.lowering.linear.weight import weight_of
from opgraft.lowering.problem import MATRIX_TILE, Problem, warps_within
from opgraft.lowering.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.targets.schema import GpuTarget

MOST_TOKENS = 16384
"""More get the variant for this many."""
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


def variant(problem: Problem[RouterAttrs], target: GpuTarget, tokens: int) -> Variant:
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
    depth, stages = gpu.pipeline(
        2 * rows + channels * weight.element_bytes, weight.in_features, target
    )

    tiles = ceil_div(tokens, rows) * across
    steps = ceil_div(weight.in_features, depth)
    slices = ceil_div(limits.compute_units, tiles)
    # Well past one workgroup for each unit, two for each take no longer.
    if slices * tiles > _ONE_EACH * limits.compute_units:
        slices = 2 * limits.compute_units // tiles
    slices = max(min(slices, steps // _LEAST_STEPS), 1)
    params = {
        "depth": depth,
        "split_k": gpu.whole_slices(steps, slices),
        "stages": min(stages, _MOST_STAGES),
        "warps": warps,
    }
    return with_terms(problem, target, (rows, channels), params)


def _split_first(
    problem: Problem[RouterAttrs], target: GpuTarget, tile: tuple[int, int], warps: int
) -> Variant:
    """With many token tiles, a launch that splits the weight once is cheaper than each doing it."""
    step_bytes, room = 2 * tile[0] + 4 * tile[1], target.limits.shared_bytes
    longest = min(room / target.preferences.stages / step_bytes, weight_of(problem).in_features)
    depth = max(power_of_two_at_most(longest), MATRIX_TILE)
    stages = max(min(target.preferences.stages, room // (depth * step_bytes)), 1)
    params = {"depth": depth, "split_k": 1, "stages": stages, "warps": warps}
    params["split_first"] = int(not problem.attrs.presplit)
    return with_terms(problem, target, tile, params)


def _count(problem: Problem[RouterAttrs]) -> int:
    return 1 if problem.operands["weight"].dtype in (problem.operands["x"].dtype, "bf16") else 2


def with_terms(
    problem: Problem[RouterAttrs], target: GpuTarget, tile: tuple[int, int], params: dict[str, int]
) -> Variant:
    """The variant with these tiles, marked as an approximation if it splits an fp32 weight."""
    # bf16 terms hold a bf16 activation exactly. An fp16 one needs tf32's longer significand.
    term = "bf16" if problem.operands["x"].dtype == "bf16" else "tf32"
    splits = problem.operands["weight"].dtype == "fp32"
    fixed = {"terms": _count(problem), "dependent_launch": int(target.limits.dependent_launch)}
    approximation = f"the weight is split into two {term} terms" if splits else ""
    return Variant("split_terms", tile, params | fixed, approximation=approximation)
