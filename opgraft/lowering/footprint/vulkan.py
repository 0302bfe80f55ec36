"""The footprint of a shader. Workgroups that their own axis cannot count go on z."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.schedule import QUAD, QUAD_BYTES, Variant
from opgraft.lowering.footprint.base import Extent, Footprint, Use, on_axes
from opgraft.lowering.footprint.results import result_sizes, rows_per_channel
from opgraft.lowering.problem import CannotRun, Problem
from opgraft.lowering.rounding import ceil_div
from opgraft.targets.schema import VulkanTarget


class Image(NamedTuple):
    batch: int
    height: int
    """Of all axes but the last."""
    width: int

    def tiles(self, pixels: int) -> int:
        """How many there are of two columns and `pixels` pixels."""
        return self.batch * ceil_div(self.height, pixels // 2) * ceil_div(self.width, 2)


def image_of(problem: Problem[Any]) -> Image:
    batch, _, *pixels = problem.operands["x"].shape
    sizes = [size for size in (batch, *pixels) if size]
    if len(sizes) <= len(pixels):
        raise CannotRun("the image is empty, or its size is not known in advance")
    return Image(sizes[0], math.prod(sizes[1:-1]), sizes[-1])


def footprint(
    variant: Variant, problem: Problem[Any], target: VulkanTarget, tokens: int
) -> Footprint:
    limits, params = target.limits, variant.params
    workgroup = (params["workgroup_x"], params.get("workgroup_y", 1), 1)
    threads, sizes = math.prod(workgroup), result_sizes(problem, tokens)
    match variant.kernel:
        case "lane_split":
            tiles = sum(variant.grid(*size) for size in sizes)
            per_token = max(params["depth"] // QUAD, threads * rows_per_channel(problem))
            grid, staged = _folded(tiles, variant), variant.tile[0] * per_token
        case "norm_rows":
            grid, staged = _folded(tokens, variant), threads
        case "rotate_quads":
            quads = sum(variant.grid(*size) for size in sizes)
            grid, staged = _folded(ceil_div(quads, threads), variant), 0
        case _:
            grid, staged = _conv_grid(variant, problem), 0
    uses = [
        Use("threads in a workgroup", threads, limits.threads_per_workgroup),
        *on_axes("threads", workgroup, limits.workgroup_size),
        *on_axes("workgroups", grid, limits.safe_counts),
        Use("bytes of shared memory", staged * QUAD_BYTES, limits.shared_bytes),
        Use("bytes of a buffer, for one token", _least_bytes(problem), limits.safe_buffer_bytes),
    ]
    return Footprint(workgroup, grid, uses)


def _folded(workgroups: int, variant: Variant) -> Extent:
    along, layers = variant.folded(workgroups)
    return along, 1, layers


def _conv_grid(variant: Variant, problem: Problem[Any]) -> Extent:
    x, y = variant.params["workgroup_x"], variant.params["workgroup_y"]
    wide, outputs = variant.kernel == "wide_tiles", problem.operands["weight"].shape[0] or 1
    pixel_groups = ceil_div(image_of(problem).tiles(variant.tile[0]), x if wide else y)
    along, layers = variant.folded(pixel_groups)
    across = ceil_div(outputs, variant.tile[1] * (y if wide else x))
    return (along, across, layers) if wide else (across, along, layers)


def _least_bytes(problem: Problem[Any]) -> int:
    """More tokens than a buffer holds take several dispatches, but each needs all weights."""
    attrs, total = problem.attrs, 0
    weights = {"weight": 1} if isinstance(attrs, PointwiseConvAttrs) else {}
    if isinstance(attrs, LinearAttrs):
        layers = zip(attrs.layers, attrs.names, strict=True)
        weights = {names.weight: layer.in_axis for layer, names in layers}
    for name, operand in problem.operands.items():
        shape = [size or 1 for size in operand.shape] or [1]
        is_image = isinstance(attrs, PointwiseConvAttrs) and len(shape) > 1
        channels = shape[weights.get(name, 1 if is_image else -1)]
        rows = math.prod(shape) // channels if name in weights else 1
        size = rows * ceil_div(channels, QUAD) * QUAD * operand.element_bytes
        total += size + -size % QUAD_BYTES
    return total
