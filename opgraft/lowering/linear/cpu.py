"""Tiles for the C++ kernels."""

from __future__ import annotations

from opgraft.common.rounding import ceil_div, power_of_two_at_most
from opgraft.declarations.linear.cpu import AddRows, DotRows
from opgraft.lowering.limits import group_width
from opgraft.lowering.linear.weight import Stacked
from opgraft.targets.schema import CpuTarget

TALLEST = 16
"""More tokens get the kernel for this many."""


def kernel(weight: Stacked, target: CpuTarget, tokens: int) -> DotRows | AddRows:
    # A channel of a gated MLP is as much work as one long row.
    rows = weight.rows_per_channel
    weight = weight._replace(
        in_features=weight.in_features * rows, out_features=weight.out_features // rows
    )
    return (_dot_rows if weight.k_contiguous else _add_rows)(weight, target, tokens)


def _dot_rows(weight: Stacked, target: CpuTarget, tokens: int) -> DotRows:
    limits, preferences = target.limits, target.preferences
    # The registers hold tokens x channels sums, a weight for each channel and one activation.
    register_tokens = min(tokens, power_of_two_at_most(limits.vector_registers / 4))
    # Each channel is a stream of its own, and more streams keep more reads in flight.
    streams = min(max(limits.vector_registers // 4, 4), 8)
    register_channels = min(group_width(limits.vector_registers - 1, register_tokens + 1), streams)
    row_bytes = weight.row_bytes
    # Long streams, as far as their sums stay in the cache.
    widest = min(
        register_channels * preferences.stream_bytes // row_bytes, limits.l1_bytes // (32 * tokens)
    )
    channels = equal_share(weight.out_features, widest, register_channels, limits.cores)
    return DotRows(
        (tokens, channels),
        lanes=limits.lanes,
        accumulators=weight.norm_accumulators(target),
        register_tokens=register_tokens,
        register_channels=register_channels,
        bf16_dot=limits.bf16_dot,
        cache_line_bytes=limits.cache_line_bytes,
        prefetch_bytes=preferences.prefetch_bytes,
        tiles_per_task=power_of_two_at_most(preferences.task_bytes / (channels * row_bytes)),
    )


def _add_rows(weight: Stacked, target: CpuTarget, tokens: int) -> AddRows:
    limits, preferences = target.limits, target.preferences
    # As wide as the first-level cache holds sums for.
    widest = limits.l1_bytes // (4 * tokens * weight.rows_per_channel)
    step = max(limits.lanes, weight.count_in(limits.cache_line_bytes))
    channels = equal_share(weight.out_features, widest, step, limits.cores)
    return AddRows(
        (tokens, channels),
        lanes=limits.lanes,
        accumulators=weight.norm_accumulators(target),
        register_rows=limits.vector_registers // 4,
        tiles_per_task=power_of_two_at_most(preferences.task_bytes / (channels * weight.row_bytes)),
    )


def equal_share(channels: int, widest: int, step: int, cores: int) -> int:
    """A tile's width, a multiple of `step`, that gives each core as many tiles as the others."""
    tiles = cores * ceil_div(channels, max(widest, step) * cores)
    return step * ceil_div(channels, tiles * step)
