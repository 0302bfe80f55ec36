"""Plans `fused.linear`. With few tokens its time is that of reading the weight once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering.descriptor import CpuTarget, GpuTarget, Target
from opgraft.lowering.problem import (
    CannotRun,
    Plan,
    Problem,
    ceil_div,
    power_of_two_at_least,
    power_of_two_at_most,
    weigh,
)

_TOKEN_TILES = (1, 2, 4, 8, 16)
_MATRIX_TILE = 16
"""The shortest side of a product on matrix units."""


class _Weight(NamedTuple):
    in_features: int
    out_features: int
    element_bytes: int
    inputs_touch: bool
    """Whether input channels are neighbours in memory, as they are in `nn.Linear`."""
    fits_matrix_units: bool


def plan(problem: Problem[LinearAttrs], target: Target) -> Plan:
    weight = _weight(problem)
    if isinstance(target, CpuTarget):
        on_cpu = _dot_rows if weight.inputs_touch else _add_rows
        schedule = Schedule("cpu", _by_tokens(problem, partial(on_cpu, weight, target)))
    else:
        schedule = Schedule("triton", _by_tokens(problem, partial(_on_gpu, weight, target)))

    stored, gains = problem.operands["weight"], target.preferences.linear
    max_tokens = int(gains.max_tokens[stored.dtype])
    if not stored.static:
        return Plan(schedule, False, "the weight's shape is dynamic")
    if stored.contiguous_axis is None:
        return Plan(schedule, False, "neither axis of the weight is contiguous in memory")
    if problem.tokens is None:
        return Plan(schedule, False, "the token count depends on data")
    if isinstance(target, GpuTarget) and not weight.inputs_touch:
        return Plan(schedule, False, "the host's matmul is as fast on a weight stored (in, out)")
    megabytes = weight.in_features * weight.out_features * weight.element_bytes / 1e6
    has_own_kernel = problem.tokens == 1 and weight.inputs_touch
    rate = (gains.one_token_saved_us_per_mb if has_own_kernel else gains.saved_us_per_mb)
    what = f"{megabytes:.3g} MB of weights"
    verdict = weigh(schedule, megabytes * rate[stored.dtype], what, problem.call_overhead_us)
    return verdict._replace(max_tokens=max_tokens)


def _weight(problem: Problem[LinearAttrs]) -> _Weight:
    x, weight, in_axis = problem.operands["x"], problem.operands["weight"], problem.attrs.in_axis
    in_features, out_features = weight.shape[in_axis], weight.shape[1 - in_axis]
    if in_features is None or out_features is None:
        raise CannotRun("the weight's shape depends on data")
    if not in_features or not out_features:
        raise CannotRun("the weight is empty")
    inputs_touch = weight.contiguous_axis != 1 - in_axis or out_features == 1
    same_16_bits = x.dtype == weight.dtype != "fp32"
    return _Weight(in_features, out_features, weight.element_bytes, inputs_touch, same_16_bits)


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


def _dot_rows(weight: _Weight, target: CpuTarget, tokens: int) -> Variant:
    limits, preferences = target.limits, target.preferences
    # The registers hold tokens x channels sums, a weight for each channel and one activation.
    register_tokens = min(tokens, power_of_two_at_most(limits.vector_registers / 4))
    register_channels = min((limits.vector_registers - 1) // (register_tokens + 1), 4)
    row_bytes = weight.in_features * weight.element_bytes
    # Long streams, while every core still gets several tiles and their sums stay in the cache.
    rows_per_stream = power_of_two_at_most(
        min(
            preferences.stream_bytes / row_bytes,
            weight.out_features / (register_channels * 4 * limits.cores),
            limits.l1_bytes / (8 * register_channels * tokens * 4),
        )
    )
    channels = register_channels * rows_per_stream
    params = {
        "lanes": limits.lanes,
        "register_tokens": register_tokens,
        "register_channels": register_channels,
        "bf16_dot": int(limits.bf16_dot),
        "cache_line_bytes": limits.cache_line_bytes,
        "prefetch_bytes": preferences.prefetch_bytes,
        "tiles_per_task": power_of_two_at_most(preferences.task_bytes / (channels * row_bytes)),
    }
    return Variant("dot_rows", (tokens, channels), params)


def _add_rows(weight: _Weight, target: CpuTarget, tokens: int) -> Variant:
    limits, preferences = target.limits, target.preferences
    # As wide as the first-level cache holds sums for, in equal shares for the cores.
    widest = limits.l1_bytes // (4 * tokens)
    tiles = limits.cores * ceil_div(weight.out_features, widest * limits.cores)
    step = max(limits.lanes, limits.cache_line_bytes // weight.element_bytes)
    channels = step * ceil_div(weight.out_features, tiles * step)
    tile_bytes = channels * weight.in_features * weight.element_bytes
    params = {
        "lanes": limits.lanes,
        "register_rows": limits.vector_registers // 4,
        "tiles_per_task": power_of_two_at_most(preferences.task_bytes / tile_bytes),
    }
    return Variant("add_rows", (tokens, channels), params)


def _on_gpu(weight: _Weight, target: GpuTarget, tokens: int) -> Variant:
    limits, preferences = target.limits, target.preferences
    warps = power_of_two_at_most(min(preferences.warps, limits.threads_per_workgroup / limits.lanes))
    longest = power_of_two_at_least(weight.in_features)
    if tokens > preferences.vector_tokens and limits.matrix_units and weight.fits_matrix_units:
        channels = power_of_two_at_most(weight.out_features / limits.compute_units)
        channels = min(max(channels, _MATRIX_TILE), 64)
        depth = power_of_two_at_most(preferences.stage_bytes / (channels * weight.element_bytes))
        depth = max(min(depth, longest), _MATRIX_TILE)
        stage_bytes = (channels + _MATRIX_TILE) * depth * weight.element_bytes
        stages = max(min(preferences.stages, limits.shared_bytes // stage_bytes), 1)
        params = {"depth": depth, "warps": warps, "stages": stages, "prefetch_depth": depth}
        kernel, tokens = "matrix_units", _MATRIX_TILE
    else:
        values = preferences.values_per_thread * warps * limits.lanes // tokens
        workgroups = limits.compute_units * preferences.workgroups_per_unit
        channels = min(power_of_two_at_most(weight.out_features / workgroups), 8)
        if not weight.inputs_touch:
            channels = 16
        depth = min(power_of_two_at_most(values / channels), longest)
        params = {"depth": depth, "warps": warps, "prefetch_depth": depth}
        kernel = "multiply_sum"
    params["dependent_launch"] = int(limits.dependent_launch)
    return Variant(kernel, (tokens, channels), params)
