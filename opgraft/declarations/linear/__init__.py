"""The kernels of linear layers, gated MLPs and routers. Those for WGSL and MLIR are here."""

from __future__ import annotations

from typing import Any, ClassVar

from msgspec import field

from opgraft.common.rounding import ceil_div
from opgraft.declarations.families import WgslKernel
from opgraft.declarations.kernel import Extent, Kernel, Use
from opgraft.declarations.problem import Problem, Sizes
from opgraft.ir.schedule import QUAD
from opgraft.ir.types import element_bytes
from opgraft.targets.schema import BankedTarget


class LinearKernel(Kernel, frozen=True):
    patterns: ClassVar[tuple[str, ...]] = ("linear", "gated_mlp", "router")

    def results(self, sizes: Sizes) -> list[tuple[int, int]]:
        widths = sizes.attrs.out_features(sizes.shapes)
        return [(sizes.tokens, width) for width in widths[:: sizes.attrs.rows_per_channel]]


class LaneSplit(LinearKernel, WgslKernel, frozen=True, kw_only=True):
    name, rule = "lane_split", "the input channels split across lanes"
    workgroup_y: int
    block_k: int = field(name="depth")
    max_workgroups: int
    buffer_bytes: int

    def grid(self, sizes: Sizes) -> Extent:
        return self.folded(super().grid(sizes)[0])

    def shared_quads(self, sizes: Sizes) -> int:
        """It holds a block of each token, and at the end each thread's sums."""
        sums: int = self.workgroup_x * self.workgroup_y * sizes.attrs.rows_per_channel
        return self.tile[0] * max(self.block_k // QUAD, sums)

    def weight_axes(self, attrs: Any) -> dict[str, int]:
        return {n.weight: layer.in_axis for layer, n in zip(attrs.layers, attrs.names, strict=True)}


class BankGroups(LinearKernel, frozen=True, kw_only=True):
    family = launcher = "mlir"
    name, patterns, on_matrix_units = "bank_groups", ("gated_mlp",), True
    subtiles: int
    group_width: int

    @property
    def banks(self) -> int:
        return self.subtiles * self.group_width

    def grid(self, sizes: Sizes) -> Extent:
        return self.tiles(sizes.tokens), 1, 1

    def buffer_bytes(self, problem: Problem[Any], target: BankedTarget) -> int:
        """What one partition holds while a token tile is at work."""
        x, weight, (tokens, channels) = problem.operands["x"], problem.operands["weight"], self.tile
        ((_, intermediate),) = self.results(problem.sizes)
        # Every group reads the whole activation, whose channels lie across the partitions.
        activation = ceil_div(x.shape[-1] or 1, target.limits.partitions) * tokens * x.element_bytes
        # The gate is drained here, and the up projection multiplies it in place.
        dtypes = (problem.attrs.layers[0].result_dtype, problem.attrs.dtype)
        drained = self.subtiles * intermediate * max(map(element_bytes, dtypes))
        weights = target.preferences.weight_buffers * channels * weight.element_bytes
        return activation + drained + weights

    def resources(self, problem: Problem[Any], target: BankedTarget) -> list[Use]:
        limits, buffered = target.limits, self.buffer_bytes(problem, target)
        return [
            Use("accumulator banks (PSUM)", self.banks, limits.banks),
            Use("buffer bytes in a partition (SBUF)", buffered, limits.buffer_bytes_per_partition),
        ]
