"""Plans layers for a host whose weights are constants, and whose nodes take any token count."""

from __future__ import annotations

import dataclasses
from typing import Any

from msgspec.structs import replace

from opgraft.ir.fused.linear import Layer
from opgraft.ir.schedule import Panels, Schedule, Storage, Variant
from opgraft.ir.types import element_bytes
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.footprint.cpu import STRIP_VECTORS
from opgraft.lowering.linear import cpu, norm
from opgraft.lowering.linear.weight import Weight, weight_of
from opgraft.lowering.problem import Operand, Plan, Problem, against_nodes
from opgraft.lowering.rounding import ceil_div, power_of_two_at_most
from opgraft.targets.schema import CpuTarget

_PANEL = Panels(0).width
_MOST_ROWS = 12
_BLOCKED_TOKENS = 128
"""Enough that widening a weight costs little beside its products."""
_MOST_PANELS = 4
_ROW_STREAMS = 4
_UNPACKED_TOKENS = (1, 8)


def plan(problem: Problem[Any], target: CpuTarget) -> Plan:
    schedule = table(problem, target)
    if problem.static_tokens and problem.tokens is not None:
        variant = replace(schedule.variant_for(problem.tokens), max_tokens=None)
        schedule = replace(schedule, variants=(variant,))

    weights = [problem.operands[names.weight] for names in problem.attrs.names]
    constants = [weight.constant for weight in weights if weight.constant]
    if len(constants) < len(weights):
        return Plan(schedule, False, "its weight can be fed at run time, so it cannot be repacked")
    profitable = all(target.preferences.onnx.linear[constant.dtype] for constant in constants)
    if not profitable and (
        wide := [constant for constant in constants if constant.dtype == "fp32"]
    ):
        reason = f"the host is as fast on an fp32 weight, and {wide[0].why_wide}"
        return Plan(schedule, False, reason)
    weight, widest, _ = _stored(problem)
    megabytes = weight.out_features * weight.row_bytes / 1e6
    return against_nodes(
        schedule, profitable, f"it reads {megabytes:.3g} MB of weights as {widest}"
    )


def table(problem: Problem[Any], target: CpuTarget) -> Schedule:
    """For any token count."""
    weight, _, storage = _stored(problem)
    packed = any(stored.panels for stored in storage)
    few = [_add_panels(weight, target)] if packed else _unpacked(weight, target)
    return Schedule("cpu", (*few, _block_panels(weight, target, packed)), storage)


def _stored(problem: Problem[Any]) -> tuple[Weight, str, tuple[Storage, ...]]:
    """The weights as the file will keep them, and the widest type among them."""
    layers = {
        n.weight: layer for n, layer in zip(problem.attrs.names, problem.attrs.layers, strict=True)
    }
    constants = {name: c for name in layers if (c := problem.operands[name].constant)}
    packed = len(constants) == len(layers) and all(c.private for c in constants.values())
    storage = tuple(
        Storage(name, c.dtype, Panels(0 if layers[name].in_axis else 1) if packed else None)
        for name, c in constants.items()
    )
    dtypes = [constants.get(name, problem.operands[name]).dtype for name in layers]
    # Packed weights may differ in type and layout. The widest one sets the tiles.
    widest = max(dtypes, key=element_bytes)
    stored = {
        name: _as_stored(problem.operands[name], layer, widest if packed else dtype, packed)
        for (name, layer), dtype in zip(layers.items(), dtypes, strict=True)
    }
    weight = weight_of(dataclasses.replace(problem, operands={**problem.operands, **stored}))
    return weight, widest, storage


def _as_stored(weight: Operand, layer: Layer, dtype: str, packed: bool) -> Operand:
    axis = 1 - layer.in_axis if packed else weight.contiguous_axis
    return weight._replace(dtype=dtype, contiguous_axis=axis)


def _unpacked(weight: Weight, target: CpuTarget) -> list[Variant]:
    return [replace(cpu.variant(weight, target, n), max_tokens=n) for n in _UNPACKED_TOKENS]


def _add_panels(weight: Weight, target: CpuTarget) -> Variant:
    rows = _register_rows(target)
    tile_bytes = _PANEL * weight.rows_per_channel * weight.row_bytes
    params = {
        **_common(weight, target, packed=True),
        # A panel is one stream. It needs as much in flight as all rows of an unpacked tile.
        "prefetch_bytes": _ROW_STREAMS * target.preferences.prefetch_bytes,
        "tiles_per_task": power_of_two_at_most(target.preferences.task_bytes / tile_bytes),
    }
    return Variant("add_panels", (2 * rows, _PANEL), params, max_tokens=2 * rows)


def _block_panels(weight: Weight, target: CpuTarget, packed: bool) -> Variant:
    limits, rows = target.limits, _register_rows(target)
    tokens = rows * ceil_div(_BLOCKED_TOKENS, rows)
    # An activation that is too long to stay in the cache serves several panels while it is there.
    panels = ceil_div(4 * tokens * weight.in_features, 2 * target.preferences.stream_bytes)
    params = {
        **_common(weight, target, packed),
        # Half of the first-level cache holds the widened strip.
        "depth": power_of_two_at_most(limits.l1_bytes / (2 * 4 * STRIP_VECTORS * limits.lanes)),
        "tiles_per_task": 1,
    }
    channels, most = weight.out_features // weight.rows_per_channel, min(panels, _MOST_PANELS)
    share = cpu.equal_share(channels, most * _PANEL, _PANEL, limits.cores)
    return Variant("block_panels", (tokens, share), params)


def _register_rows(target: CpuTarget) -> int:
    # Beside the sums, the registers hold one strip of weights and one activation.
    spare = target.limits.vector_registers - STRIP_VECTORS - 1
    return min(group_width(spare, STRIP_VECTORS), _MOST_ROWS)


def _common(weight: Weight, target: CpuTarget, packed: bool) -> dict[str, int]:
    return {
        "lanes": target.limits.lanes,
        **norm.cpu_params(weight, target),
        "register_tokens": _register_rows(target),
        "panel_channels": _PANEL,
        "packed": int(packed),
    }
