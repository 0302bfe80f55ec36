"""Plans `fused.linear`. With few tokens its time is that of reading the weight once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import msgspec

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering.descriptor import CpuTarget, GpuTarget, Target
from opgraft.lowering.linear import cpu, gpu
from opgraft.lowering.linear.weight import weight_of
from opgraft.lowering.problem import Plan, Problem, power_of_two_at_least, weigh

_TOKEN_TILES = (1, 2, 4, 8, 16)


def plan(problem: Problem[LinearAttrs], target: Target) -> Plan:
    weight = weight_of(problem)
    if isinstance(target, CpuTarget):
        schedule = Schedule("cpu", _by_tokens(problem, partial(cpu.variant, weight, target)))
    else:
        schedule = Schedule("triton", _by_tokens(problem, partial(gpu.variant, weight, target)))

    stored, gains = problem.operands["weight"], target.preferences.linear
    max_tokens = gains.max_tokens[stored.dtype]
    if not stored.static:
        return Plan(schedule, False, "the weight's shape is dynamic")
    if stored.contiguous_axis is None:
        return Plan(schedule, False, "neither axis of the weight is contiguous in memory")
    if problem.tokens is None:
        return Plan(schedule, False, "the token count is not known in advance")
    if isinstance(target, GpuTarget):
        if not weight.inputs_touch:
            return Plan(schedule, False, "the host is about as fast on a weight stored (in, out)")
        if gpu.has_many_short_rows(weight, target):
            return Plan(schedule, False, "the host is faster on so many short weight rows")
        if gpu.needs_split(weight, target):
            max_tokens = min(max_tokens, target.preferences.vector_tokens)
    megabytes = weight.out_features * weight.row_bytes / 1e6
    has_own_kernel = problem.tokens == 1 and weight.inputs_touch
    rate = gains.one_token_saved_us_per_mb if has_own_kernel else gains.saved_us_per_mb
    what = f"{megabytes:.3g} MB of weights"
    verdict = weigh(schedule, megabytes * rate[stored.dtype], what, problem.call_overhead_us)
    return verdict._replace(max_tokens=max_tokens)


def _by_tokens(
    problem: Problem[LinearAttrs], variant_for: Callable[[int], Variant]
) -> tuple[Variant, ...]:
    """The variant for a static count. For a dynamic one, a table of all that differ."""
    if problem.static_tokens:
        return (variant_for(min(power_of_two_at_least(problem.tokens or 1), _TOKEN_TILES[-1])),)
    largest = {repr(variant_for(tokens)): tokens for tokens in _TOKEN_TILES}
    *bounded, last = largest.values()
    table = (msgspec.structs.replace(variant_for(bound), max_tokens=bound) for bound in bounded)
    return (*table, variant_for(last))
