"""The C++ kernels. `accumulators` are those of a norm, if one is merged in."""

from __future__ import annotations

from typing import Any, Self

from msgspec import ValidationError, field

from opgraft.common.rounding import ceil_div
from opgraft.declarations.families import REGISTER_BLOCKS, CpuTiles, scaled
from opgraft.declarations.kernel import Extent, Knob, Use, any_size, one_of, powers
from opgraft.declarations.linear import LinearKernel
from opgraft.declarations.problem import Problem, Sizes
from opgraft.ir.schedule import Variant
from opgraft.ir.weights import Dense, Panels, Quantised
from opgraft.targets.schema import CpuTarget

STRIP_VECTORS = 2
"""The width of the strips that a panel is multiplied in."""
_STACK_BYTES = 1 << 19
"""A tile's sums lie on the stack of one of the host's threads."""


class CpuLinear(LinearKernel, CpuTiles, frozen=True, kw_only=True):
    accumulators: int | None = None

    @classmethod
    def from_variant(cls, variant: Variant) -> Self:
        kernel = super().from_variant(variant)
        if variant.tile[1] % (step := kernel.multiples()[1]):
            raise ValidationError(f"its tile's width is no multiple of {step}")
        return kernel

    def grid(self, sizes: Sizes) -> Extent:
        """The layers' channels are numbered one after another."""
        step = self.panel_channels if isinstance(self, _OuterProducts | AddCodes) else 1
        channels = sum(step * ceil_div(width, step) for _, width in self.results(sizes))
        return self.tiles(sizes.tokens, channels), 1, 1

    def resources(self, problem: Problem[Any], target: CpuTarget) -> list[Use]:
        sums = 4 * self.tile[0] * self.tile[1] * problem.attrs.rows_per_channel
        sums *= 1 + isinstance(self, AddCodes)
        stack = Use("bytes of sums on the stack", sums, _STACK_BYTES)
        return [*super().resources(problem, target), stack]

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        channels = sum(width for _, width in self.results(problem.sizes))
        return {"tile_channels": scaled(self.tile[1], channels)}


class DotRows(CpuLinear, frozen=True, kw_only=True):
    """For a weight that is contiguous along k: a dot product for each output."""

    name, rule = "dot_rows", "dot products, within the vector registers"
    register_tokens: int
    register_channels: int
    bf16_dot: bool
    cache_line_bytes: int
    prefetch_bytes: int
    tiles_per_task: int
    l2_prefetch_bytes: int = 0
    """How much further on a second prefetch goes, into the second-level cache. 0 is for none."""

    def registers(self) -> int:
        """At least four sums, a weight for each of their columns, and one activation."""
        return max(self.register_tokens * self.register_channels, 4) + self.register_channels + 1

    def multiples(self) -> tuple[int, int]:
        return 1, self.register_channels

    def streams(self, attrs: Any) -> list[str]:
        return [names.weight for names in attrs.names[:: attrs.rows_per_channel]]

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        heights = [n for n in REGISTER_BLOCKS if n <= self.tile[0]]
        return super().knobs(problem, target) | {
            "register_tokens": one_of(self.register_tokens, heights),
            "register_channels": one_of(self.register_channels, REGISTER_BLOCKS[:-1]),
            "prefetch_bytes": _prefetch(self.prefetch_bytes),
        }


class DotCodes(CpuLinear, frozen=True, kw_only=True):
    """For a quantised weight whose codes run along k. The activation is put into their order."""

    name, rule = "dot_codes", "dot products with codes that are decoded in registers"
    formats = (Quantised,)
    register_tokens: int
    register_channels: int
    cache_line_bytes: int
    prefetch_bytes: int
    l2_prefetch_bytes: int
    tiles_per_task: int

    registers, multiples, streams = DotRows.registers, DotRows.multiples, DotRows.streams

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        heights = [n for n in (1, 2, 4, 8) if n <= self.tile[0]]
        return super().knobs(problem, target) | {
            "register_tokens": one_of(self.register_tokens, heights),
            "register_channels": one_of(self.register_channels, (1, 2, 4)),
            "prefetch_bytes": _prefetch(self.prefetch_bytes),
        }


class Int8Rows(DotCodes, frozen=True, kw_only=True):
    """For few tokens of a layer whose activation is rounded to 8 bits."""

    name, rule = "int8_rows", "dot products of integers, with the activation rounded to 8 bits"

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        knobs = super().knobs(problem, target)
        return {name: knob for name, knob in knobs.items() if name != "register_channels"}


class AddCodes(CpuLinear, frozen=True, kw_only=True):
    """For one whose codes run along its outputs. `panel_channels` of them are summed at once."""

    name, rule = "add_codes", "scaled rows of codes that are decoded in registers"
    formats = (Quantised,)
    register_tokens: int
    panel_channels: int
    cache_line_bytes: int
    prefetch_bytes: int
    l2_prefetch_bytes: int
    tiles_per_task: int
    streamed: bool
    """Whether each panel's codes are one run of memory."""

    def registers(self) -> int:
        return self.register_tokens * self.panel_channels // self.lanes + 3

    def multiples(self) -> tuple[int, int]:
        return 1, self.panel_channels

    def streams(self, attrs: Any) -> list[str]:
        return DotRows.streams(self, attrs) if self.streamed else []  # type: ignore[arg-type]

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        return super().knobs(problem, target) | {"prefetch_bytes": _prefetch(self.prefetch_bytes)}


class AddRows(CpuLinear, frozen=True, kw_only=True):
    """For one that is contiguous along its outputs: each row is scaled and added to the sums."""

    name = "add_rows"
    register_rows: int
    tiles_per_task: int

    def registers(self) -> int:
        return self.register_rows + 2

    def multiples(self) -> tuple[int, int]:
        return 1, self.lanes

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        rows = one_of(self.register_rows, (2, 4, 8, 16))
        return super().knobs(problem, target) | {"register_rows": rows}


class _OuterProducts(CpuLinear, frozen=True, kw_only=True):
    register_tokens: int
    panel_channels: int
    packed: bool

    def registers(self) -> int:
        return (self.register_tokens + 1) * STRIP_VECTORS + 1

    def multiples(self) -> tuple[int, int]:
        return self.register_tokens, self.panel_channels


class AddPanels(_OuterProducts, frozen=True, kw_only=True):
    """For few tokens: panels go from memory straight into registers."""

    name, formats, at_run_time = "add_panels", (Panels,), ("tiles_per_task",)
    prefetch_bytes: int
    tiles_per_task: int

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        return super().knobs(problem, target) | {
            "register_tokens": one_of(self.register_tokens, REGISTER_BLOCKS),
            "prefetch_bytes": _prefetch(self.prefetch_bytes),
        }


class BlockPanels(_OuterProducts, frozen=True, kw_only=True):
    """For many: `block_k` rows of a strip are widened once, into the first-level cache."""

    name, formats = "block_panels", (Dense, Panels, Quantised)
    block_k: int = field(name="depth")
    tiles_per_task: int

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        return super().knobs(problem, target) | {
            "tile_tokens": scaled(self.tile[0], 2 * problem.sizes.tokens),
            "block_k": powers(self.block_k, 32, 1024),
        }


class Int8Panels(_OuterProducts, frozen=True, kw_only=True):
    """For many tokens of a layer whose activation is rounded to 8 bits."""

    name, rule = "int8_panels", "products of integers, with the activation rounded to 8 bits"
    formats = (Quantised,)
    tiles_per_task: int


def _prefetch(start: int) -> Knob:
    return any_size(start, (256, 512, 1024, 2048, 4096, 8192), 1 << 20)
