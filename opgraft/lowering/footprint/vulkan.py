"""A convolution shader's. Workgroups along the pixels that their axis cannot count go on z."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from opgraft.ir.schedule import Variant
from opgraft.lowering.descriptor import VulkanTarget
from opgraft.lowering.footprint.base import Footprint, Use, on_axes
from opgraft.lowering.problem import CannotRun, Problem, ceil_div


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


def footprint(variant: Variant, problem: Problem[Any], target: VulkanTarget) -> Footprint:
    limits, params, wide = target.limits, variant.params, variant.kernel == "wide_tiles"
    x, y = params["workgroup_x"], params["workgroup_y"]
    pixel_groups = ceil_div(image_of(problem).tiles(variant.tile[0]), x if wide else y)
    layers = ceil_div(pixel_groups, params["max_workgroups"])
    along = ceil_div(pixel_groups, layers)
    across = ceil_div(
        problem.operands["weight"].shape[0] or 1, variant.tile[1] * (y if wide else x)
    )
    grid = (along, across, layers) if wide else (across, along, layers)
    uses = [
        Use("threads in a workgroup", x * y, limits.threads_per_workgroup),
        *on_axes("threads", (x, y, 1), limits.workgroup_size),
        *on_axes("workgroups", grid, limits.safe_counts),
        Use("bytes of shared memory", 0, limits.shared_bytes),
    ]
    return Footprint((x, y, 1), grid, uses)
