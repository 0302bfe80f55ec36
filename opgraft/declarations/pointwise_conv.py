"""The kernels of a 1x1 convolution: a matrix product with a row for each pixel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from msgspec import field
from msgspec.structs import replace

from opgraft.common.rounding import ceil_div
from opgraft.declarations.families import REGISTER_BLOCKS, CpuTiles, WgslKernel, scaled
from opgraft.declarations.kernel import Extent, Kernel, Knob, Knobs, one_of
from opgraft.declarations.linear.triton import MatrixProduct
from opgraft.declarations.problem import Problem, Sizes
from opgraft.targets.schema import CpuTarget, GpuTarget

_RULE = "a matrix product with a row for each pixel"


class _Conv(Kernel, frozen=True):
    patterns = ("pointwise_conv",)

    def results(self, sizes: Sizes) -> list[tuple[int, int]]:
        return [(sizes.tokens, sizes.shapes["weight"][0])]


class CpuConv(_Conv, CpuTiles, frozen=True, kw_only=True):
    """A tile spans all channels."""

    name, rule = "conv_pixels", _RULE
    register_tokens: int
    register_vectors: int
    tiles_per_task: int

    def grid(self, sizes: Sizes) -> Extent:
        return self.tiles(sizes.tokens), 1, 1

    def registers(self) -> int:
        return (self.register_tokens + 1) * self.register_vectors + 1

    def multiples(self) -> tuple[int, int]:
        return self.register_tokens, 1

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        return {
            "tile_tokens": scaled(self.tile[0], 2 * problem.sizes.tokens),
            "register_tokens": one_of(self.register_tokens, REGISTER_BLOCKS[1:]),
            "register_vectors": one_of(self.register_vectors, (1, 2, 3, 4)),
        }


class TritonConv(_Conv, MatrixProduct, frozen=True, kw_only=True):
    name, rule = "conv_pixels", _RULE
    stages: int
    warps: int
    dependent_launch: bool
    maxnreg: int | None = field(default=None, name="most_registers")

    def inputs(self, sizes: Sizes) -> int:
        return sizes.shapes["x"][1]

    def tuned(self, values: Knobs, problem: Problem[Any], target: GpuTarget) -> Self:
        """A cap on the registers suits one size of workgroup."""
        new = super().tuned(values, problem, target)
        return new if replace(new, stages=self.stages) == self else replace(new, maxnreg=None)


class Image(NamedTuple):
    batch: int
    height: int
    """Of all axes but the last."""
    width: int

    @classmethod
    def of(cls, shape: Sequence[int]) -> Image:
        return cls(shape[0], math.prod(shape[2:-1]), shape[-1])

    def tiles(self, pixels: int) -> int:
        """How many there are of two columns and `pixels` pixels."""
        return self.batch * ceil_div(self.height, pixels // 2) * ceil_div(self.width, 2)


class WgslConv(_Conv, WgslKernel, frozen=True, kw_only=True):
    channel_axis = 1
    workgroup_y: int
    max_workgroups: int
    buffer_bytes: int

    def weight_axes(self, attrs: Any) -> dict[str, int]:
        return {"weight": 1}

    def grid(self, sizes: Sizes) -> Extent:
        wide, x, y = isinstance(self, WideTiles), self.workgroup_x, self.workgroup_y
        pixel_groups = ceil_div(Image.of(sizes.shapes["x"]).tiles(self.tile[0]), x if wide else y)
        along, _, layers = self.folded(pixel_groups)
        across = ceil_div(sizes.shapes["weight"][0], self.tile[1] * (y if wide else x))
        return (along, across, layers) if wide else (across, along, layers)


class WideTiles(WgslConv, frozen=True):
    """2 x 2 pixels by 8 channels, with the pixels along x."""

    name = "wide_tiles"


class NarrowTiles(WgslConv, frozen=True):
    """2 x 1 pixels by 4 channels, with the pixels along y."""

    name = "narrow_tiles"
