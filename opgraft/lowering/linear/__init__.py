"""Plans `fused.linear` and `fused.gated_mlp`. Their time is that of reading the weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering.descriptor import CpuTarget, GpuTarget
from opgraft.lowering.descriptor.gpu import WaveSplit
from opgraft.lowering.linear import cpu, gpu, panels, wave_split
from opgraft.lowering.linear.weight import Weight, weight_of
from opgraft.lowering.problem import Plan, Problem, weigh
from opgraft.lowering.tokens import by_tokens

_TALLEST_CPU_TILE = 16
_TALLEST_GPU_TILE = 128


def plan(problem: Problem[Any], target: CpuTarget | GpuTarget) -> Plan:
    if problem.node_by_node and isinstance(target, CpuTarget):
        return panels.plan(problem, target)
    weight = weight_of(problem)
    if isinstance(target, GpuTarget) and target.preferences.wave_split:
        return _by_wave_split(problem, weight, target.preferences.wave_split, target)
    if isinstance(target, CpuTarget):
        variants = by_tokens(problem, partial(cpu.variant, weight, target), _TALLEST_CPU_TILE)
    else:
        variants = by_tokens(problem, partial(gpu.variant, weight, target), _TALLEST_GPU_TILE)
    schedule = Schedule(target.kernels, variants)

    stored, gains = problem.operands["weight"], target.preferences.linear
    max_tokens = gains.max_tokens[stored.dtype]
    if doubt := unknown_gain(problem):
        return Plan(schedule, False, doubt)
    if isinstance(target, GpuTarget):
        if not weight.inputs_touch:
            return Plan(schedule, False, "the host is about as fast on a weight stored (in, out)")
        if gpu.has_many_short_rows(weight, target):
            return Plan(schedule, False, "the host is faster on so many short weight rows")
        if weight.normed and problem.tokens != 1:
            return Plan(schedule, False, "past one token, a norm is faster in a launch of its own")
    megabytes = weight.out_features * weight.row_bytes / 1e6
    has_own_kernel = problem.tokens == 1 and weight.inputs_touch
    rate = gains.one_token_saved_us_per_mb if has_own_kernel else gains.saved_us_per_mb
    what = f"{megabytes:.3g} MB of weights"
    verdict = weigh(schedule, megabytes * rate[stored.dtype], what, problem.call_overhead_us)
    return verdict._replace(max_tokens=max_tokens)


def _by_wave_split(
    problem: Problem[Any], weight: Weight, rule: WaveSplit, target: GpuTarget
) -> Plan:
    """What it cannot run gets the general kernels, which the default policy does not choose."""
    cannot = wave_split.cannot(problem, weight, rule, target)

    def variant(tokens: int) -> Variant:
        tile = next((tile for tile in rule.tiles if tokens <= tile.max_tokens), None)
        if tile and not cannot:
            return wave_split.variant(problem, tile, rule, target)
        return gpu.variant(weight, target, tokens)

    schedule = Schedule("triton", by_tokens(problem, variant, _TALLEST_GPU_TILE))
    if doubt := unknown_gain(problem):
        return Plan(schedule, False, doubt)
    if fault := cannot or wave_split.should_not(weight, rule):
        return Plan(schedule, False, f"wave-split-K {fault}")
    reason = f"it is in the range of wave-split-K: up to {rule.max_in_features} input channels"
    return Plan(schedule, True, reason, rule.tiles[-1].max_tokens)


def unknown_gain(problem: Problem[Any]) -> str | None:
    weights = [problem.operands[names.weight] for names in problem.attrs.names]
    if not all(weight.static for weight in weights):
        return "the weight's shape is dynamic"
    if any(weight.contiguous_axis is None for weight in weights):
        return "neither axis of the weight is contiguous in memory"
    return "the token count is not known in advance" if problem.tokens is None else None
