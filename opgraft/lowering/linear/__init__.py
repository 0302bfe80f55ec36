"""Plans `fused.linear` and `fused.gated_mlp`. Their time is that of reading the weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from opgraft.common.rounding import power_of_two_at_least
from opgraft.declarations.families import MATRIX_TILE
from opgraft.declarations.kernel import Kernel
from opgraft.declarations.linear.triton import DenseMma, Gemv
from opgraft.declarations.problem import Problem
from opgraft.lowering.linear import cpu, gpu, quantised, wave_split
from opgraft.lowering.linear.weight import unknown_gain, weight_of
from opgraft.lowering.plan import Plan, by_tokens, cost_benefit
from opgraft.targets.schema import CpuTarget, GpuTarget

_MOST_GEMV_TOKENS = 8
"""With more, it is never the faster."""


def plan(problem: Problem[Any], target: CpuTarget | GpuTarget) -> Plan:
    if quantised.is_quantised(problem):
        return quantised.plan(problem, target)
    if problem.node_by_node and isinstance(target, CpuTarget):
        return cpu.plan_node(problem, target)
    weight = weight_of(problem)
    if isinstance(target, GpuTarget) and target.preferences.wave_split:
        return wave_split.plan(problem, weight, target.preferences.wave_split, target)
    if isinstance(target, CpuTarget):
        schedule = by_tokens(problem, partial(cpu.kernel, weight, target), cpu.TALLEST)
    else:
        schedule = by_tokens(problem, partial(gpu.kernel, weight, target), gpu.TALLEST)

    stored, gains = problem.attrs.weights(problem.operands)[0], target.preferences.linear
    max_tokens = gains.max_tokens[stored.dtype]
    if reason := unknown_gain(problem):
        return Plan(schedule, False, reason)
    if isinstance(target, GpuTarget):
        if not (
            weight.k_contiguous or (weight.fits_matrix_units and target.preferences.in_out_weights)
        ):
            reason = f"{problem.framework} is about as fast on a weight stored (in, out)"
            return Plan(schedule, False, reason)
        if gpu.has_many_short_rows(weight, target):
            reason = f"{problem.framework} is faster on so many short weight rows"
            return Plan(schedule, False, reason)
        traced = schedule.variant_for(problem.tokens or 1)
        is_lone_row = problem.tokens == 1 and traced.kernel == Gemv.name
        if weight.normed and not (is_lone_row or traced.kernel == DenseMma.name):
            return Plan(schedule, False, "a norm is faster in a launch of its own here")
        first, *others = problem.attrs.layers
        if weight.fits_matrix_units and (others or first.epilogue):
            max_tokens = max(max_tokens, gains.max_merged_tokens)
    megabytes = weight.out_features * weight.row_bytes / 1e6
    has_own_kernel = problem.tokens == 1 and weight.k_contiguous
    rate = gains.one_token_saved_us_per_mb if has_own_kernel else gains.saved_us_per_mb
    what = f"{megabytes:.3g} MB of weights"
    verdict = cost_benefit(schedule, megabytes * rate[stored.dtype], what, problem.call_overhead_us)
    return verdict._replace(max_tokens=max_tokens)


def alternatives(problem: Problem[Any], target: CpuTarget | GpuTarget, tokens: int) -> list[Kernel]:
    """The kernels that the tuner may try beside the rule's."""
    if quantised.is_quantised(problem):
        return []
    if isinstance(target, CpuTarget):
        return cpu.node_alternatives(problem, target, tokens) if problem.node_by_node else []
    weight, rounded = weight_of(problem), min(power_of_two_at_least(tokens), gpu.TALLEST)
    found: list[Kernel] = [gpu.gemv(weight, target, rounded)] if tokens <= _MOST_GEMV_TOKENS else []
    if target.limits.matrix_units and weight.fits_matrix_units:
        found.append(gpu.gemm(weight, target, rounded))
    if tokens <= MATRIX_TILE and gpu.can_mma(weight, target):
        found.append(gpu.dense_mma(weight, target, rounded))
    return found
