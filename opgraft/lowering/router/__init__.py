"""Plans `fused.router`: as a linear layer for few tokens, and on matrix units for many."""

from __future__ import annotations

from functools import partial

from opgraft.ir.fused.router import RouterAttrs
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering import linear
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.descriptor import CpuTarget, GpuTarget
from opgraft.lowering.descriptor.gpu import RouterPolicies
from opgraft.lowering.linear import gpu
from opgraft.lowering.linear.weight import Weight, weight_of
from opgraft.lowering.problem import (
    MATRIX_TILE,
    Plan,
    Problem,
    ceil_div,
    power_of_two_at_least,
    power_of_two_at_most,
    warps_within,
    weigh,
)
from opgraft.lowering.router import policies
from opgraft.lowering.tokens import at_each_count, by_tokens

LARGEST = 16384
_WIDEST = 64
_MOST_STAGES = 3
"""So that two workgroups share a unit: one splits weights while the other multiplies."""
_ONE_EACH = 1.25
_LEAST_STEPS = 2
"""In one slice of a split row. Fewer would not repay the slice's partial sums."""


def plan(problem: Problem[RouterAttrs], target: CpuTarget | GpuTarget) -> Plan:
    if not isinstance(target, GpuTarget) or not may_use_matrix_units(problem, target):
        return linear.plan(problem, target)
    x, weight, rule = problem.operands["x"], weight_of(problem), target.preferences.router.policies
    misfit = _misfit(problem, weight, rule) if rule else None
    if rule and not misfit:
        return _by_policies(problem, weight, rule, target)

    schedule = Schedule("triton", by_tokens(problem, partial(_variant, problem, target), LARGEST))
    if doubt := misfit or linear.unknown_gain(problem):
        return Plan(schedule, False, doubt)
    activations = (problem.tokens or 0) * weight.in_features * x.element_bytes
    megabytes = (weight.out_features * weight.row_bytes + activations) / 1e6
    saved_us = megabytes * target.preferences.router.saved_us_per_mb
    return weigh(schedule, saved_us, f"{megabytes:.3g} MB of operands", problem.call_overhead_us)


def may_use_matrix_units(problem: Problem[RouterAttrs], target: GpuTarget) -> bool:
    x, weight = (problem.operands[name].dtype for name in ("x", "weight"))
    has_units = target.limits.matrix_units and (target.limits.tf32 or x in ("bf16", weight))
    return has_units and (weight != "fp32" or problem.may_approximate)


def _variant(problem: Problem[RouterAttrs], target: GpuTarget, tokens: int) -> Variant:
    weight = weight_of(problem)
    if tokens <= target.preferences.router.vector_tokens and weight.inputs_touch:
        return gpu.multiply_sum(weight, target, tokens)
    return split_terms(problem, target, tokens)


def split_terms(problem: Problem[RouterAttrs], target: GpuTarget, tokens: int) -> Variant:
    limits, preferences, weight = target.limits, target.preferences, weight_of(problem)
    warps = warps_within(preferences.warps, limits)
    budget = warps * limits.lanes * preferences.matrix_values_per_thread // _terms(problem)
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
    return _with_terms(problem, target, (rows, channels), params)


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
    return _with_terms(problem, target, tile, params)


def _misfit(problem: Problem[RouterAttrs], weight: Weight, rule: RouterPolicies) -> str | None:
    if [problem.operands[name].dtype for name in ("x", "weight")] != ["bf16", "fp32"]:
        return "the tile policies take a bf16 activation and an fp32 weight"
    if weight.out_features % rule.channel_multiple:
        return f"the tile policies need a multiple of {rule.channel_multiple} output channels"
    return None


def _by_policies(
    problem: Problem[RouterAttrs], weight: Weight, rule: RouterPolicies, target: GpuTarget
) -> Plan:
    limits, cores = target.limits, target.limits.compute_units

    def variant(tokens: int) -> Variant:
        _, rows, split_k = policies.choose(tokens, weight, rule, cores)
        subgroups = ceil_div(rows, rule.subgroup_tokens) * (rule.channels / rule.subgroup_channels)
        stage_bytes = rule.depth * (2 * rows + rule.channels * weight.element_bytes)
        params = {
            "depth": rule.depth,
            "split_k": split_k,
            "stages": max(min(rule.stages, limits.shared_bytes // stage_bytes), 1),
            "warps": warps_within(subgroups, limits),
        }
        return _with_terms(problem, target, (rows, rule.channels), params)

    bounds = policies.bounds(weight, rule, cores)
    schedule = Schedule("triton", at_each_count(problem, variant, bounds))
    if doubt := linear.unknown_gain(problem):
        return Plan(schedule, False, doubt)
    name, _, split_k = policies.choose(problem.tokens or 1, weight, rule, cores)
    split = f"with the input channels split {split_k} ways" if split_k > 1 else "with no split"
    reason = f"the {name} tile policy, {split}, for {cores} compute units"
    return Plan(schedule, True, reason, rule=f"{name} tile policy")


def _terms(problem: Problem[RouterAttrs]) -> int:
    return 1 if problem.operands["weight"].dtype in (problem.operands["x"].dtype, "bf16") else 2


def _with_terms(
    problem: Problem[RouterAttrs], target: GpuTarget, tile: tuple[int, int], params: dict[str, int]
) -> Variant:
    # bf16 terms hold a bf16 activation exactly. An fp16 one needs tf32's longer significand.
    term = "bf16" if problem.operands["x"].dtype == "bf16" else "tf32"
    splits = problem.operands["weight"].dtype == "fp32"
    fixed = {"terms": _terms(problem), "dependent_launch": int(target.limits.dependent_launch)}
    approximation = f"the weight is split into two {term} terms" if splits else ""
    return Variant("split_terms", tile, params | fixed, approximation=approximation)
