"""What the kernels of one family share: their workgroups, and the limits that they are held to."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from msgspec.structs import replace

from opgraft.common.rounding import ceil_div
from opgraft.declarations.kernel import Extent, Kernel, Knob, Knobs, Use, any_size
from opgraft.declarations.problem import Problem, Sizes
from opgraft.ir.schedule import QUAD, QUAD_BYTES, UNTILED, Variant
from opgraft.targets.schema import CpuTarget, GpuTarget, VulkanTarget

WIDEST = 1 << 16
"""The most that a tuning file may ask for as a size of a C++ kernel."""
REGISTER_BLOCKS = (1, 2, 3, 4, 6, 8, 12)
VECTOR_BYTES = 16
"""The widest load of one GPU thread."""
MATRIX_TILE = 16
"""The shortest side of a product on matrix units."""
SPLITS, MOST_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64), 256


class CpuKernel(Kernel, frozen=True, kw_only=True):
    """A C++ function of its name. Its workgroup is one thread."""

    family = launcher = "cpu"
    at_run_time: ClassVar[Collection[str]] = ("tile_channels", "tiles_per_task")
    """These follow a model's sizes. They are no template arguments, so its layers share builds."""
    lanes: int

    def registers(self) -> int:
        raise NotImplementedError(f"{self.name} declares no registers")

    def streams(self, attrs: Any) -> list[str]:
        """The weights that its tasks read in order, one after another. A replay prefetches them."""
        return []

    def resources(self, problem: Problem[Any], target: CpuTarget) -> list[Use]:
        return [Use("vector registers", self.registers(), target.limits.vector_registers)]


class CpuTiles(CpuKernel, frozen=True, kw_only=True):
    """One whose tasks are runs of tiles."""

    if TYPE_CHECKING:
        tiles_per_task: int

    def multiples(self) -> tuple[int, int]:
        """What the sides of its tile must be multiples of."""
        return 1, 1

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        return {"tiles_per_task": scaled(self.tiles_per_task, WIDEST)}

    def tuned(self, values: Knobs, problem: Problem[Any], target: CpuTarget) -> Self:
        kernel = super().tuned(values, problem, target)
        sides = zip(kernel.tile, kernel.multiples(), strict=True)
        rows, channels = (step * ceil_div(side, step) for side, step in sides)
        same_task = max(self.tiles_per_task * self.tile[1] // channels, 1)
        tiles = values.get("tiles_per_task", same_task)
        return replace(kernel, tile=(rows, channels), tiles_per_task=tiles)


def scaled(size: int, most: int) -> Knob:
    sizes = (size // 4, size // 2, size * 2, size * 4)
    return any_size(size, [n for n in sizes if 0 < n <= most], WIDEST)


class TritonKernel(Kernel, frozen=True, kw_only=True):
    """Every side of a Triton block is a power of two."""

    family = launcher = "triton"
    if TYPE_CHECKING:  # Each kernel has these in a place of its own among its stored parameters.
        warps: int
        dependent_launch: bool

    def accumulators(self, problem: Problem[Any]) -> int:
        """The fp32 sums that one workgroup keeps in registers."""
        raise NotImplementedError(f"{self.name} declares no accumulators")

    def shared_bytes(self, problem: Problem[Any]) -> int:
        """What it stages. The compiler may add a little for layouts."""
        return 0

    def scratch(self, sizes: Sizes) -> int:
        """The fp32 elements of a buffer that passes values from one of its launches to another."""
        return 0

    def threads(self, target: GpuTarget) -> int:
        return self.warps * target.limits.lanes

    def workgroup(self, target: GpuTarget) -> Extent:
        return self.threads(target), 1, 1

    def resources(self, problem: Problem[Any], target: GpuTarget) -> list[Use]:
        limits, threads = target.limits, self.threads(target)
        sums = ceil_div(self.accumulators(problem), threads)
        return [
            Use("threads in a workgroup", threads, limits.threads_per_workgroup),
            *_on_axes("workgroups", self.grid(problem.sizes), limits.workgroup_counts),
            Use("bytes of shared memory", self.shared_bytes(problem), limits.shared_bytes),
            Use("registers for a thread's sums", sums, limits.registers_per_thread),
        ]


class WgslKernel(Kernel, frozen=True, kw_only=True):
    """Workgroups past `max_workgroups` go on z. Past `buffer_bytes`, it is dispatched again."""

    family = launcher = "wgsl"
    channel_axis: ClassVar[int] = -1
    workgroup_x: int
    if TYPE_CHECKING:
        max_workgroups: int
        buffer_bytes: int

    def shared_quads(self, sizes: Sizes) -> int:
        return 0

    def weight_axes(self, attrs: Any) -> dict[str, int]:
        """The operands that each dispatch needs whole, with the axis of their input channels."""
        return {}

    def workgroup(self, target: object = None) -> Extent:
        return self.workgroup_x, getattr(self, "workgroup_y", 1), 1

    def folded(self, workgroups: int) -> Extent:
        layers = max(ceil_div(workgroups, self.max_workgroups), 1)
        return ceil_div(workgroups, layers), 1, layers

    def resources(self, problem: Problem[Any], target: VulkanTarget) -> list[Use]:
        limits, workgroup, sizes = target.limits, self.workgroup(), problem.sizes
        least_bytes = self._least_bytes(problem)
        return [
            Use("threads in a workgroup", math.prod(workgroup), limits.threads_per_workgroup),
            *_on_axes("threads", workgroup, limits.workgroup_size),
            *_on_axes("workgroups", self.grid(sizes), limits.safe_counts),
            Use(
                "bytes of shared memory", self.shared_quads(sizes) * QUAD_BYTES, limits.shared_bytes
            ),
            Use("bytes of a buffer, for one token", least_bytes, limits.safe_buffer_bytes),
        ]

    def _least_bytes(self, problem: Problem[Any]) -> int:
        weights, total = self.weight_axes(problem.attrs), 0
        for name, given in problem.sizes.shapes.items():
            shape = given or [1]
            channels = shape[weights.get(name, self.channel_axis if len(shape) > 1 else -1)]
            rows = math.prod(shape) // channels if name in weights else 1
            size = rows * ceil_div(channels, QUAD) * QUAD * problem.operands[name].element_bytes
            total += size + -size % QUAD_BYTES
        return total


def _on_axes(what: str, used: Extent, limits: Sequence[int] | None) -> list[Use]:
    """For x, and for another axis if it is in use."""
    return [
        Use(f"{what} on {'xyz'[axis]}", size, limits[axis] if limits else None)
        for axis, size in enumerate(used)
        if size > 1 or not axis
    ]


class CustomKernel(Kernel, frozen=True, kw_only=True):
    """It divides its work as it likes, and its planner answers for the target's limits."""

    launcher = "custom"
    params: dict[str, int]

    @classmethod
    def from_variant(cls, variant: Variant) -> Self:
        return cls(UNTILED, params=variant.params)

    @property
    def variant(self) -> Variant:
        return Variant(self.name, self.tile, self.params)

    def grid(self, sizes: Sizes) -> tuple[int, int, int]:
        return 1, 1, 1

    def resources(self, problem: Problem[Any], target: Any) -> list[Use]:
        return []
