"""Tiles for the C++ kernels."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div, power_of_two_at_most
from opgraft.declarations.kernel import Kernel
from opgraft.declarations.linear.cpu import (
    STRIP_VECTORS,
    AddPanels,
    AddRows,
    BlockPanels,
    DotRows,
    Int8Panels,
)
from opgraft.declarations.problem import Problem
from opgraft.ir.schedule import Packing, Storage
from opgraft.ir.types import element_bytes
from opgraft.ir.weights import DENSE, Panels
from opgraft.lowering.linear.weight import Stacked, weight_of
from opgraft.lowering.plan import TASKS_PER_CORE, Plan, against_nodes, for_any_count, group_width
from opgraft.targets.schema import CpuTarget

TALLEST = 16
"""More tokens get the kernel for this many."""
_PANEL = Packing(0).width
_MOST_ROWS = 12
_BLOCKED_TOKENS = 128
"""Enough that widening a weight costs little beside its products."""
_MOST_PANELS = 4
_MOST_DOT_ROWS = 4
_AHEAD, _L2_AHEAD = 4, 8
"""Multiples of `prefetch_bytes`, for a weight that is read as one stream."""
_UNPACKED_TOKENS = (1, 8)


def kernel(weight: Stacked, target: CpuTarget, tokens: int) -> DotRows | AddRows:
    return (dot_rows if weight.k_contiguous else _add_rows)(weight.by_channel(), target, tokens)


def dot_rows(weight: Stacked, target: CpuTarget, tokens: int) -> DotRows:
    limits, preferences = target.limits, target.preferences
    # The registers hold tokens x channels sums, a weight for each channel and one activation.
    register_tokens = min(tokens, power_of_two_at_most(limits.vector_registers / 4))
    register_channels = group_width(limits.vector_registers - 1, register_tokens + 1)
    # One row at a time is read fastest. More rows share the loads of more tokens, or of one that
    # is too long to stay in the first-level cache.
    is_long = 4 * weight.in_features > weight.rows_per_channel * limits.l1_bytes // 2
    register_channels = min(register_channels, max(register_tokens, 1 + is_long), _MOST_DOT_ROWS)
    row_bytes = weight.row_bytes
    # With several tiles each, one thread can take over from another.
    share = weight.out_features * row_bytes // (TASKS_PER_CORE * limits.cores)
    tile_bytes = min(max(share, preferences.task_bytes), preferences.stream_bytes)
    widest = min(ceil_div(tile_bytes, row_bytes), limits.l1_bytes // (32 * tokens))
    step = math.lcm(register_channels, limits.lanes)  # Whole vectors are stored fastest.
    channels = min(
        step * ceil_div(widest, step),
        equal_share(weight.out_features, weight.out_features, register_channels, limits.cores),
    )
    return DotRows(
        (tokens, channels),
        lanes=limits.lanes,
        accumulators=weight.norm_accumulators(target),
        register_tokens=register_tokens,
        register_channels=register_channels,
        bf16_dot=limits.bf16_dot,
        cache_line_bytes=limits.cache_line_bytes,
        prefetch_bytes=_AHEAD * preferences.prefetch_bytes,
        l2_prefetch_bytes=_L2_AHEAD * preferences.prefetch_bytes * limits.needs_l2_prefetch,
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


def plan_node(problem: Problem[Any], target: CpuTarget) -> Plan:
    """For a host whose weights are constants, and whose nodes take any token count."""
    storage = _storage(problem)
    weight, widest = _as_stored(problem.stored_as(storage))
    schedule = replace(for_any_count(problem, _kernels(weight, target)), storage=storage)
    weights = [problem.operands[names.weight] for names in problem.attrs.names]
    constants = [weight.constant for weight in weights if weight.constant]
    if len(constants) < len(weights):
        return Plan(schedule, False, "its weight can be fed at run time, so it cannot be repacked")
    gains = all(target.preferences.onnx.linear[constant.dtype] for constant in constants)
    if not gains and (wide := [constant for constant in constants if constant.dtype == "fp32"]):
        reason = f"onnxruntime is as fast on an fp32 weight, and {wide[0].why_wide}"
        return Plan(schedule, False, reason)
    megabytes = weight.out_features * weight.row_bytes / 1e6
    return against_nodes(schedule, gains, f"it reads {megabytes:.3g} MB of weights as {widest}")


def node_alternatives(problem: Problem[Any], target: CpuTarget, tokens: int) -> list[Kernel]:
    *few, (_, many) = _kernels(_as_stored(problem.stored_as(_storage(problem)))[0], target)
    return [next((kernel for most, kernel in few if tokens <= (most or 0)), few[-1][1]), many]


def _storage(problem: Problem[Any]) -> tuple[Storage, ...]:
    """Dense constants are narrowed, and packed if this op alone reads all of its weights."""
    layers = dict(zip((n.weight for n in problem.attrs.names), problem.attrs.layers, strict=True))
    dense = (name for name, layer in layers.items() if layer.format == DENSE)
    constants = {name: c for name in dense if (c := problem.operands[name].constant)}
    packs = len(constants) == len(layers) and all(c.private for c in constants.values())
    return tuple(
        Storage(name, c.dtype, Packing(0 if layers[name].in_axis else 1) if packs else None)
        for name, c in constants.items()
    )


def _as_stored(problem: Problem[Any]) -> tuple[Stacked, str]:
    """Also gives their widest type. Panels may differ in type, and that one sets the tiles."""
    operands, attrs = dict(problem.operands), problem.attrs
    widest = max((operands[names.weight].dtype for names in attrs.names), key=element_bytes)
    for layer, names in zip(attrs.layers, attrs.names, strict=True):
        if isinstance(layer.format, Panels):
            operands[names.weight] = operands[names.weight]._replace(dtype=widest)
    return weight_of(dataclasses.replace(problem, operands=operands)), widest


def _outer_products(weight: Stacked, target: CpuTarget, rows: int) -> dict[str, Any]:
    return {
        "lanes": target.limits.lanes,
        "accumulators": weight.norm_accumulators(target),
        "register_tokens": rows,
        "panel_channels": _PANEL,
        "packed": weight.format is Panels,
    }


def _panels_per_task(weight: Stacked, target: CpuTarget) -> int:
    tile_bytes = _PANEL * weight.rows_per_channel * weight.row_bytes
    return power_of_two_at_most(target.preferences.task_bytes / tile_bytes)


def int8_panels(weight: Stacked, target: CpuTarget, has_one_scale: bool) -> Int8Panels:
    """Unless all have one scale, each sum of integers has a sum of floats beside it."""
    rows = max(_register_rows(target) // (1 if has_one_scale else 2), 1)
    tile = rows * ceil_div(_BLOCKED_TOKENS, rows), _PANEL
    return Int8Panels(
        tile,
        tiles_per_task=_panels_per_task(weight, target),
        **_outer_products(weight, target, rows),
    )


def block_panels(weight: Stacked, target: CpuTarget) -> BlockPanels:
    limits, preferences, rows = target.limits, target.preferences, _register_rows(target)
    tokens = rows * ceil_div(_BLOCKED_TOKENS, rows)
    # An activation that is too long to stay in the cache serves several panels while it is there.
    panels = min(ceil_div(2 * tokens * weight.in_features, preferences.stream_bytes), _MOST_PANELS)
    channels = weight.out_features // weight.rows_per_channel
    return BlockPanels(
        (tokens, equal_share(channels, panels * _PANEL, _PANEL, limits.cores)),
        # Half of the first-level cache holds the widened strip.
        block_k=power_of_two_at_most(limits.l1_bytes / (2 * 4 * STRIP_VECTORS * limits.lanes)),
        tiles_per_task=1,
        **_outer_products(weight, target, rows),
    )


def _kernels(weight: Stacked, target: CpuTarget) -> list[tuple[int | None, Kernel]]:
    """For any token count, each after the most that it is for."""
    many, rows = block_panels(weight, target), _register_rows(target)
    if weight.format is not Panels:
        return [*((n, kernel(weight, target, n)) for n in _UNPACKED_TOKENS), (None, many)]
    few = AddPanels(
        (2 * rows, _PANEL),
        prefetch_bytes=_AHEAD * target.preferences.prefetch_bytes,
        tiles_per_task=_panels_per_task(weight, target),
        **_outer_products(weight, target, rows),
    )
    return [(2 * rows, few), (None, many)]


def _register_rows(target: CpuTarget) -> int:
    # Beside the sums, the registers hold one strip of weights and one activation.
    spare = target.limits.vector_registers - STRIP_VECTORS - 1
    return min(group_width(spare, STRIP_VECTORS), _MOST_ROWS)
