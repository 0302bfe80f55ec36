"""Plans `fused.pointwise_conv` for Vulkan and WebGPU, where a thread computes one small tile.

A wide tile is 2 x 2 pixels by 8 channels, and workgroups run along the pixels on x. A narrow one is
2 x 1 pixels by 4 channels, and they run along them on y. The images of a batch are stacked.
"""

from __future__ import annotations

from typing import NamedTuple

from opgraft.common.rounding import ceil_div, power_of_two_at_least
from opgraft.declarations.pointwise_conv import Image, NarrowTiles, WideTiles
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.schedule import QUAD
from opgraft.lowering.plan import Plan, dispatch_limits, only
from opgraft.targets.schema import VulkanTarget
from opgraft.targets.schema.vulkan import RowAligned, VulkanLimits

_WIDE, _NARROW = (4, 2 * QUAD), (2, QUAD)
_SQUARE, _SHORT_SIDE = 8, 6


class _Workgroup(NamedTuple):
    """Its threads along each."""

    pixels: int
    channels: int


def plan(problem: Problem[PointwiseConvAttrs], target: VulkanTarget) -> Plan:
    limits, preferences = target.limits, target.preferences.pointwise_conv
    outputs, inputs = problem.operands["weight"].shape[:2]
    if not outputs or not inputs:
        raise CannotRun("the weight is empty, or its shape is not known in advance")
    batch, _, *sides = problem.operands["x"].shape
    if not (batch and all(sides)):
        raise CannotRun("the image is empty, or its size is not known in advance")
    image, dtype = Image.of(problem.sizes.shapes["x"]), problem.operands["x"].dtype
    pixels = image.batch * image.height * image.width
    work = ceil_div(pixels, _WIDE[0]) * ceil_div(outputs, _WIDE[1])
    wide = dtype in preferences.wide_tile_from and work >= preferences.wide_tile_from[dtype]
    tile, axis = (_WIDE, 0) if wide else (_NARROW, 1)
    pixel_tiles, channel_tiles = image.tiles(tile[0]), ceil_div(outputs, tile[1])
    need = ceil_div(pixel_tiles, limits.safe_counts[axis])

    rule, aligned = "general", preferences.row_aligned
    if not wide:
        rule, group = "narrow", _narrow(pixel_tiles, channel_tiles, target)
    elif (
        aligned
        and dtype in aligned.dtypes
        and ceil_div(outputs, QUAD) >= ceil_div(inputs, QUAD)
        and (along_row := _row_aligned(image, channel_tiles, need, aligned, limits))
    ):
        rule, group = "row-aligned", along_row
    else:
        group = _general(channel_tiles, need, target)
    if group.pixels < need:
        rule, group = f"{rule}, re-tiled", _lengthened(group, need, axis, limits)

    x, y = group if wide else reversed(group)
    kind = WideTiles if wide else NarrowTiles
    kernel = kind(tile, workgroup_x=x, workgroup_y=y, **dispatch_limits(limits, axis))
    reason = f"a {rule} workgroup over {pixel_tiles} pixel tiles and {channel_tiles} channel tiles"
    return Plan(only(kernel), True, reason, rule=rule)


def _halved(threads: int, limit: int) -> int:
    while threads > limit:
        threads //= 2
    return threads


def _fit(threads: int, limits: VulkanLimits) -> int:
    return _halved(threads, min(limits.threads_per_workgroup, limits.workgroup_size[0]))


def _row_aligned(
    image: Image, channel_tiles: int, need: int, rule: RowAligned, limits: VulkanLimits
) -> _Workgroup | None:
    fits = channel_tiles in rule.channel_tiles and image.tiles(_WIDE[0]) >= rule.least_pixel_tiles
    most, row = _fit(rule.threads, limits) // channel_tiles, ceil_div(image.width, 2)
    if not fits or most < need or channel_tiles > limits.workgroup_size[1]:
        return None
    divisor = next(size for size in range(most, 0, -1) if row % size == 0)
    return _Workgroup(divisor if 2 * divisor >= most and divisor >= need else most, channel_tiles)


def _general(channel_tiles: int, need: int, target: VulkanTarget) -> _Workgroup:
    limits, preferences = target.limits, target.preferences.pointwise_conv
    threads, least = _fit(preferences.threads, limits), preferences.least_x
    while least < min(need, threads):
        least *= 2
    channels = min(power_of_two_at_least(channel_tiles), max(threads // least, 1))
    channels = _halved(channels, limits.workgroup_size[1])
    return _Workgroup(threads // channels, channels)


def _narrow(pixel_tiles: int, channel_tiles: int, target: VulkanTarget) -> _Workgroup:
    limits, column = target.limits, target.preferences.pointwise_conv.narrow_column
    if column and pixel_tiles >= column:
        pixels, channels = column, 1
    elif channel_tiles < _SHORT_SIDE:
        pixels, channels = 2 * _SQUARE, _SQUARE // 2
    elif pixel_tiles < _SHORT_SIDE:
        pixels, channels = _SQUARE // 2, 2 * _SQUARE
    else:
        pixels, channels = _SQUARE, _SQUARE
    channels = _fit(channels, limits)
    room = min(limits.threads_per_workgroup // channels, limits.workgroup_size[1])
    return _Workgroup(_halved(pixels, room), channels)


def _lengthened(group: _Workgroup, need: int, axis: int, limits: VulkanLimits) -> _Workgroup:
    """Longer along the pixels than is preferred. What the limits still leave over goes on z."""
    most = min(limits.threads_per_workgroup, limits.workgroup_size[axis])
    pixels = min(power_of_two_at_least(need), most)
    return _Workgroup(pixels, max(group.pixels * group.channels // pixels, 1))
