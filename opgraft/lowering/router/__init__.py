"""Plans `fused.router`: as a linear layer for few tokens, and on matrix units for many."""

from __future__ import annotations

from functools import partial

from opgraft.ir.fused.router import RouterAttrs
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering import linear
from opgraft.lowering.linear import gpu
from opgraft.lowering.linear.weight import unknown_gain, weight_of
from opgraft.lowering.problem import Plan, Problem, weigh
from opgraft.lowering.router import policies, terms
from opgraft.lowering.tokens import by_tokens
from opgraft.targets.schema import CpuTarget, GpuTarget


def plan(problem: Problem[RouterAttrs], target: CpuTarget | GpuTarget) -> Plan:
    if not isinstance(target, GpuTarget) or not terms.can_run(problem, target):
        return linear.plan(problem, target)
    x, weight, rule = problem.operands["x"], weight_of(problem), target.preferences.router.policies
    mismatch = policies.mismatch(problem, weight, rule) if rule else None
    if rule and not mismatch:
        return policies.plan(problem, weight, rule, target)

    variants = by_tokens(problem, partial(_variant, problem, target), terms.MOST_TOKENS)
    schedule = Schedule("triton", variants)
    if doubt := mismatch or unknown_gain(problem):
        return Plan(schedule, False, doubt)
    activations = (problem.tokens or 0) * weight.in_features * x.element_bytes
    megabytes = (weight.out_features * weight.row_bytes + activations) / 1e6
    saved_us = megabytes * target.preferences.router.saved_us_per_mb
    return weigh(schedule, saved_us, f"{megabytes:.3g} MB of operands", problem.call_overhead_us)


def _variant(problem: Problem[RouterAttrs], target: GpuTarget, tokens: int) -> Variant:
    weight = weight_of(problem)
    if tokens <= target.preferences.router.vector_tokens and weight.k_contiguous:
        return gpu.multiply_sum(weight, target, tokens)
    return terms.variant(problem, target, tokens)
