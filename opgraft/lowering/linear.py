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
    VECTOR_BYTES,
    CannotRun,
    Plan,
    Problem,
    ceil_div,
    power_of_two_at_least,
    power_of_two_at_most,
    warps_within,
    weigh,
)

_TOKEN_TILES = (1, 2, 4, 8, 16)
_MATRIX_TILE = 16
"""The shortest side of a product on matrix units."""
_WIDE_TILE = 64
_MOST_VECTOR_TOKENS = 4
"""Past this, multiplying and summing is bound by arithmetic, and a taller tile only spills."""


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
        return Plan(
            schedule, False, "the host's matmul is about as fast on a weight stored (in, out)"
        )
    megabytes = weight.in_features * weight.out_features * weight.element_bytes / 1e6
    has_own_kernel = problem.tokens == 1 and weight.inputs_touch
    rate = gains.one_token_saved_us_per_mb if has_own_kernel else gains.saved_us_per_mb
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
    # Long streams, as far as their sums stay in the cache.
    widest = min(
        register_channels * preferences.stream_bytes // row_bytes, limits.l1_bytes // (32 * tokens)
    )
    channels = _equal_share(weight.out_features, widest, register_channels, limits.cores)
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
    # As wide as the first-level cache holds sums for.
    widest = limits.l1_bytes // (4 * tokens)
    step = max(limits.lanes, limits.cache_line_bytes // weight.element_bytes)
    channels = _equal_share(weight.out_features, widest, step, limits.cores)
    tile_bytes = channels * weight.in_features * weight.element_bytes
    params = {
        "lanes": limits.lanes,
        "register_rows": limits.vector_registers // 4,
        "tiles_per_task": power_of_two_at_most(preferences.task_bytes / tile_bytes),
    }
    return Variant("add_rows", (tokens, channels), params)


def _equal_share(channels: int, widest: int, step: int, cores: int) -> int:
    """A tile's width, a multiple of `step`, that gives each core as many tiles as the others."""
    tiles = cores * ceil_div(channels, max(widest, step) * cores)
    return step * ceil_div(channels, tiles * step)


def _on_gpu(weight: _Weight, target: GpuTarget, tokens: int) -> Variant:
    few_tokens = tokens <= target.preferences.vector_tokens and weight.inputs_touch
    if few_tokens or not (target.limits.matrix_units and weight.fits_matrix_units):
        return _multiply_sum(weight, target, tokens)
    return _matrix_units(weight, target)


def _multiply_sum(weight: _Weight, target: GpuTarget, tokens: int) -> Variant:
    limits, preferences = target.limits, target.preferences
    tokens = min(tokens, _MOST_VECTOR_TOKENS)
    # As many weight rows as tokens, so that the activation costs no more loads than the weight.
    channels = tokens if weight.inputs_touch else _MATRIX_TILE
    per_thread = power_of_two_at_most(
        min(preferences.weights_per_thread, 2 * preferences.values_per_thread / (tokens * channels))
    )
    # Too few tiles to fill the device get more warps each, which share the input channels.
    to_fill = limits.compute_units * preferences.warps_per_unit * channels / weight.out_features
    longest = power_of_two_at_least(weight.in_features)
    useful = longest / (limits.lanes * min(per_thread, VECTOR_BYTES // weight.element_bytes))
    warps = warps_within(min(max(to_fill, preferences.narrow_warps), useful), limits)
    depth = min(per_thread * warps * limits.lanes, longest)
    crowded = tokens * channels * per_thread > preferences.values_per_thread
    params = {
        "depth": depth,
        "fold": min(VECTOR_BYTES // weight.element_bytes, depth) if crowded else 1,
        "warps": warps,
        "dependent_launch": int(limits.dependent_launch),
    }
    return Variant("multiply_sum", (tokens, channels), params)


def _matrix_units(weight: _Weight, target: GpuTarget) -> Variant:
    limits, preferences = target.limits, target.preferences
    # Wide tiles load the activation less often, and a third of the units can keep memory busy.
    wide = weight.out_features / _WIDE_TILE >= limits.compute_units / 3 or not weight.inputs_touch
    channels = _WIDE_TILE if wide else _MATRIX_TILE
    step_bytes = (channels + _MATRIX_TILE) * weight.element_bytes
    stage_bytes = min(preferences.stage_bytes, limits.shared_bytes / preferences.stages)
    depth = power_of_two_at_most(min(stage_bytes / step_bytes, weight.in_features / 2))
    depth = max(depth, _MATRIX_TILE)
    # A narrow tile that has its unit to itself needs more loads in flight.
    alone = not wide and weight.out_features <= channels * limits.compute_units
    stages = 2 * preferences.stages - 1 if alone else preferences.stages
    params = {
        "depth": depth,
        "stages": min(stages, limits.shared_bytes // (depth * step_bytes)),
        "warps": warps_within(preferences.warps if wide else preferences.narrow_warps, limits),
        "dependent_launch": int(limits.dependent_launch),
    }
    return Variant("matrix_units", (_MATRIX_TILE, channels), params)
