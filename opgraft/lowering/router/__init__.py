"""Plans `fused.router`: as a linear layer for few tokens, and on matrix units for many."""

from __future__ import annotations

from functools import partial

from opgraft.common.rounding import power_of_two_at_least
from opgraft.declarations.kernel import Kernel
from opgraft.declarations.linear.triton import Gemm
from opgraft.declarations.problem import Problem
from opgraft.ir.fused.linear import RouterAttrs
from opgraft.lowering import linear
from opgraft.lowering.linear import gpu
from opgraft.lowering.linear.weight import unknown_gain, weight_of
from opgraft.lowering.plan import Plan, by_tokens, cost_benefit
from opgraft.lowering.router import policies, terms
from opgraft.targets.schema import CpuTarget, GpuTarget


def plan(problem: Problem[RouterAttrs], target: CpuTarget | GpuTarget) -> Plan:
    if not isinstance(target, GpuTarget) or not terms.can_run(problem, target):
        return linear.plan(problem, target)
    x, weight, rule = problem.operands["x"], weight_of(problem), target.preferences.router.policies
    mismatch = policies.mismatch(problem, weight, rule) if rule else None
    if rule and not mismatch:
        return policies.plan(problem, weight, rule, target)

    schedule = by_tokens(problem, partial(_kernel, problem, target), terms.MOST_TOKENS)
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
    return terms.kernel(problem, target, tokens)


def alternatives(
    problem: Problem[RouterAttrs], target: CpuTarget | GpuTarget, tokens: int
) -> list[Kernel]:
    found = [k for k in linear.alternatives(problem, target, tokens) if not isinstance(k, Gemm)]
    if isinstance(target, GpuTarget) and terms.can_run(problem, target):
        rounded = min(power_of_two_at_least(tokens), terms.MOST_TOKENS)
        found.append(terms.kernel(problem, target, rounded))
    return found
