"""Plans `fused.router`: as a linear layer for few tokens, and on matrix units for many."""

from __future__ import annotations

from functools import partial

from opgraft.ir.fused.router import RouterAttrs
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering import linear
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.descriptor import GpuTarget, Target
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
from opgraft.lowering.tokens import by_tokens

_LARGEST = 16384
_WIDEST = 64
_MOST_STAGES = 3
"""So that two workgroups share a unit: one splits weights while the other multiplies."""
_LEAST_STEPS = 2
"""In one slice of a split row. Fewer would not repay the slice's partial sums."""


def plan(problem: Problem[RouterAttrs], target: Target) -> Plan:
    x, stored = problem.operands["x"], problem.operands["weight"]
    approximates = stored.dtype == "fp32"
    if not isinstance(target, GpuTarget) or not target.limits.matrix_units:
        return linear.plan(problem, target)
    if approximates and not problem.may_approximate:
        return linear.plan(problem, target)

    weight = weight_of(problem)
    variant = partial(_variant, weight, x.dtype, stored.dtype, target)
    schedule = Schedule("triton", by_tokens(problem, variant, _LARGEST))
    if doubt := linear.unknown_gain(problem):
        return Plan(schedule, False, doubt)
    activations = (problem.tokens or 0) * weight.in_features * x.element_bytes
    megabytes = (weight.out_features * weight.row_bytes + activations) / 1e6
    saved_us = megabytes * target.preferences.router.saved_us_per_mb
    return weigh(schedule, saved_us, f"{megabytes:.3g} MB of operands", problem.call_overhead_us)


def _variant(weight: Weight, x: str, stored: str, target: GpuTarget, tokens: int) -> Variant:
    limits, preferences = target.limits, target.preferences
    if tokens <= preferences.router.vector_tokens and weight.inputs_touch:
        return gpu.multiply_sum(weight, target, tokens)
    # bf16 terms hold a bf16 activation exactly. An fp16 one needs tf32's longer significand.
    terms = 1 if stored in (x, "bf16") else 2
    warps = warps_within(preferences.warps, limits)
    budget = warps * limits.lanes * preferences.matrix_values_per_thread // terms
    channels = min(max(power_of_two_at_least(weight.out_features), MATRIX_TILE), _WIDEST)
    tallest = power_of_two_at_most(group_width(budget, channels))
    rows = max(min(tokens, tallest, 2 * _WIDEST), MATRIX_TILE)
    depth, stages = gpu.pipeline(
        2 * rows + channels * weight.element_bytes, weight.in_features, target
    )

    tiles = ceil_div(tokens, rows) * ceil_div(weight.out_features, channels)
    steps = ceil_div(weight.in_features, depth)
    slices = max(min(ceil_div(limits.compute_units, tiles), steps // _LEAST_STEPS), 1)
    params = {
        "depth": depth,
        "terms": terms,
        "split_k": ceil_div(steps, ceil_div(steps, slices)),
        "stages": min(stages, _MOST_STAGES),
        "warps": warps,
        "dependent_launch": int(limits.dependent_launch),
    }
    term = "bf16" if x == "bf16" else "tf32"
    approximation = f"the weight is split into two {term} terms" if stored == "fp32" else ""
    return Variant("split_terms", (rows, channels), params, approximation=approximation)
