"""The Triton kernels. `chunk` is how much of a row a merged norm reads at once."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar, Self

from msgspec import field
from msgspec.structs import replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least
from opgraft.declarations.families import (
    MATRIX_TILE,
    MOST_SPLITS,
    SPLITS,
    VECTOR_BYTES,
    TritonKernel,
)
from opgraft.declarations.kernel import Extent, Knob, Knobs, Launch, any_size, one_of, powers
from opgraft.declarations.linear import LinearKernel
from opgraft.declarations.linear.fragments import Codes, codes_of, fragments_of
from opgraft.declarations.linear.packing import schemes_of
from opgraft.declarations.problem import Problem, Sizes
from opgraft.ir.types import element_bytes
from opgraft.ir.weights import Dense, Quantised
from opgraft.targets.schema import GpuTarget

_FIRST_WITH_BF16, _FIRST_WITH_FP8 = 80, 89
"""NVIDIA's architectures."""
_EARLY_LOADS = (0, 1, 2, 3, 4, 6, 8)
_ADDED_AT_ONCE = 256
"""Of each slice: a vector for each thread of two warps, so that no load waits for another."""
_REDUCED_CHANNELS, _SPLIT_AT_ONCE = 128, 2048
"""The tiles' widths in the launches that add up a router's slices, and that split its weight."""


class _Linear(LinearKernel, TritonKernel, frozen=True, kw_only=True):
    def tile_workgroups(self, sizes: Sizes) -> int:
        return super().grid(sizes)[0]

    def grid(self, sizes: Sizes) -> Extent:
        """Each token's shared norm is stored by a workgroup of its own."""
        return self.tile_workgroups(sizes) + sizes.tokens * bool(sizes.attrs.shared_norm), 1, 1


class _Vector(_Linear, frozen=True, kw_only=True):
    """Off the matrix units. `fold` neighbouring products share one accumulator."""

    if TYPE_CHECKING:
        block_k: int
        fold: int

    def accumulators(self, problem: Problem[Any]) -> int:
        return math.prod(self.tile) * _rows_per_channel(problem) * (self.block_k // self.fold)


class Gemv(_Vector, frozen=True, kw_only=True):
    name, rule = "multiply_sum", "multiply and sum, for few tokens"
    formats = (Dense, Quantised)
    block_k: int = field(name="depth")
    fold: int
    warps: int
    early_load: int | None = None
    """How many blocks of weights are loaded before the wait. With none, one is prefetched."""
    dependent_launch: bool
    chunk: int | None = None

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        per_load, early = VECTOR_BYTES // problem.operands["weight"].element_bytes, self.early_load
        return {
            "tile_channels": powers(self.tile[1], 1, 32),
            "block_k": powers(self.block_k, 32, 16384),
            "warps": powers(self.warps, 1, 16),
            "fold": one_of(self.fold, (1, per_load)),
        } | ({} if early is None else {"early_load": one_of(early, _EARLY_LOADS, 0)})

    def tuned(self, values: Knobs, problem: Problem[Any], target: GpuTarget) -> Self:
        fold = min(values["fold"], values["block_k"])
        return super().tuned({**values, "fold": fold}, problem, target)

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        longest, threads = power_of_two_at_least(_inputs(problem.sizes)), self.threads(target)
        loaded = self.block_k * self.tile[1] * problem.attrs.rows_per_channel / threads
        sums = self.accumulators(problem) / threads
        early = max(self.early_load or 0, 1)
        in_use = self.block_k <= longest and (early - 1) * self.block_k < _inputs(problem.sizes)
        return in_use and 8 <= loaded <= 128 / early and sums <= 128


class InWarps(_Linear, frozen=True, kw_only=True):
    """It feeds NVIDIA's matrix units from registers. Its warps share out the input channels."""

    on_matrix_units = True

    @staticmethod
    def architecture(target: GpuTarget) -> int:
        """NVIDIA's number for it, or 0 if it has no such instructions."""
        limits = target.limits
        name, _, number = (limits.architecture or "").partition("_")
        fits = name == "sm" and limits.matrix_units and limits.lanes == 32
        return int(number) if fits and int(number) >= _FIRST_WITH_BF16 else 0

    def accumulators(self, problem: Problem[Any]) -> int:
        return self.warps * max(self.tile[0], 8) * self.tile[1] * _rows_per_channel(problem)


class DenseMma(InWarps, frozen=True, kw_only=True):
    name, rule = "mma_dense", "matrix units, with a workgroup's warps sharing out each row"
    step: ClassVar[int] = 32
    """Input channels."""
    group: ClassVar[int] = 8
    """The tokens, and the output channels, of one instruction's operand."""
    steps: int
    """A warp loads so many at once."""
    warps: int
    dependent_launch: bool
    chunk: int | None = None

    @property
    def block_k(self) -> int:
        return self.warps * self.steps * self.step

    def words(self, problem: Problem[Any]) -> int:
        """Those that a thread loads in one round."""
        return self.steps * (self.tile[1] * _rows_per_channel(problem) + max(self.tile[0], 8)) // 2

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        return {
            "tile_channels": powers(self.tile[1], 8, 64),
            "steps": one_of(self.steps, _EARLY_LOADS[1:]),
            "warps": powers(self.warps, 1, 16),
        }

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        return 16 <= self.words(problem) <= 128 and self.block_k < 2 * _inputs(problem.sizes)


class Mma(InWarps, frozen=True, kw_only=True):
    name, rule = "mma_codes", "matrix units, on codes that are decoded in registers"
    formats = (Quantised,)
    steps: int
    """So many are loaded at once. Each has at most 128 input channels, with one scale."""
    warps: int
    double_buffer: bool
    """Whether a warp loads its next steps while it works, at the cost of their registers."""
    dependent_launch: bool
    chunk: int | None = None

    @staticmethod
    def codes(problem: Problem[Any], target: GpuTarget) -> list[tuple[Codes, ...]] | None:
        """Those of each result's weights. None if it cannot run them."""
        attrs, number = problem.attrs, InWarps.architecture(target)
        x_dtype = attrs.activation_dtype(problem.operands["x"].dtype)
        if not number or "fp32" in (x_dtype, *(layer.dtype for layer in attrs.layers)):
            return None
        found = [own for scheme in schemes_of(problem) if (own := codes_of(*scheme, x_dtype))]
        needs_fp8 = any(own.decoding == "e4m3" for own in found)
        if len(found) < len(attrs.layers) or (needs_fp8 and number < _FIRST_WITH_FP8):
            return None
        return [*zip(*[iter(found)] * attrs.rows_per_channel, strict=True)]

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        return {
            "tile_channels": powers(self.tile[1], 8, 64),
            "steps": powers(self.steps, 1, 8),
            "warps": powers(self.warps, 1, 16),
            "double_buffer": one_of(self.double_buffer, (0, 1)),
        }

    def excess(
        self, problem: Problem[Any], target: GpuTarget, tokens: int | None = None
    ) -> str | None:
        results = self.codes(problem, target) or [()]
        if not all(own and fragments_of(own, self.tile[1], self.steps) for own in results):
            return "its codes do not fill such a tile"
        return super().excess(problem, target, tokens)

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        if not (results := self.codes(problem, target)):
            return False
        codes = results[0][0]
        block_k = self.steps * codes.step
        words = self.tile[1] * _rows_per_channel(problem) * block_k * codes.layout.bits / 1024
        return 8 <= words <= 64 and self.warps * block_k < 2 * _inputs(problem.sizes)


class WaveSplitK(_Vector, frozen=True, kw_only=True):
    name, rule = "wave_split_k", "wave-split-K"
    rows_per_wave: int
    unroll: int
    block_k: int = field(name="depth")
    fold: int
    warps: int
    workgroups: int
    """So many persistent ones each take every n-th tile."""
    stage_elements: int
    dependent_launch: bool

    def grid(self, sizes: Sizes) -> Extent:
        return self.workgroups, 1, 1

    def workgroup(self, target: GpuTarget) -> Extent:
        return target.limits.lanes, self.warps, 1

    def shared_bytes(self, problem: Problem[Any]) -> int:
        elements = min(problem.sizes.tokens, self.tile[0]) * _inputs(problem.sizes)
        return min(elements, self.stage_elements) * problem.operands["x"].element_bytes

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        rows = powers(self.rows_per_wave, 1, 8)
        return {"rows_per_wave": rows, "unroll": powers(self.unroll, 1, 8)}

    def tuned(self, values: Knobs, problem: Problem[Any], target: GpuTarget) -> Self:
        block_k = self.block_k // self.unroll * values["unroll"]
        sized = {"block_k": block_k, "tile_channels": self.warps * values["rows_per_wave"]}
        return super().tuned({**values, **sized}, problem, target)

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        return math.prod(self.tile) * self.block_k <= 1 << 20  # Triton's largest tensor.


class MatrixProduct(TritonKernel, frozen=True, kw_only=True):
    """A pipelined product on the matrix units. A convolution is one too."""

    on_matrix_units = True
    block_k: int = field(name="depth")
    if TYPE_CHECKING:
        stages: int

    def inputs(self, sizes: Sizes) -> int:
        return _inputs(sizes)

    def accumulators(self, problem: Problem[Any]) -> int:
        return self.tile[0] * self.tile[1] * _rows_per_channel(problem)

    def staged_dtypes(self, problem: Problem[Any]) -> list[str]:
        return [problem.operands[name].dtype for name in ("x", "weight")]

    def shared_bytes(self, problem: Problem[Any]) -> int:
        x_bytes, weight_bytes = map(element_bytes, self.staged_dtypes(problem))
        step = self.tile[0] * x_bytes + self.tile[1] * _rows_per_channel(problem) * weight_bytes
        return self.stages * self.block_k * step

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        return {
            "tile_tokens": powers(self.tile[0], MATRIX_TILE, 256),
            "tile_channels": powers(self.tile[1], MATRIX_TILE, 256),
            "block_k": powers(self.block_k, MATRIX_TILE, 1024),
            "warps": powers(self.warps, 1, 8),
            "stages": one_of(self.stages, range(1, 7)),
        }

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        sizes = problem.sizes
        inputs, outputs = self.inputs(sizes), max(width for _, width in self.results(sizes))
        sides = zip((*self.tile, self.block_k), (sizes.tokens, outputs, inputs), strict=True)
        fits = all(side <= max(power_of_two_at_least(size), MATRIX_TILE) for side, size in sides)
        steps, sums = (
            ceil_div(inputs, self.block_k),
            self.accumulators(problem) / self.threads(target),
        )
        in_use = getattr(self, "split_k", 1) <= steps and self.stages <= steps + 1
        return fits and in_use and 2 * _rows_per_channel(problem) <= sums <= 128


class Gemm(_Linear, MatrixProduct, frozen=True, kw_only=True):
    name, rule = "matrix_units", "matrix units, within the accumulator budget"
    split_k: int
    stages: int
    warps: int
    dependent_launch: bool
    chunk: int | None = None

    def slices(self, sizes: Sizes) -> tuple[int, int]:
        """How many slices of k are not empty, and the length of each."""
        length = self.block_k * max(ceil_div(_inputs(sizes), self.block_k * self.split_k), 1)
        return max(ceil_div(_inputs(sizes), length), 1), length

    def tile_workgroups(self, sizes: Sizes) -> int:
        return super().tile_workgroups(sizes) * self.slices(sizes)[0]

    def launches(self, sizes: Sizes) -> dict[str, Launch]:
        height = min(max(_ADDED_AT_ONCE // self.tile[1], 1), self.tile[0])
        adding = replace(self, tile=(height, self.tile[1]), stages=1, warps=min(self.warps, 2))
        reduce = Launch((_Linear.tile_workgroups(adding, sizes), 1, 1), adding)
        return super().launches(sizes) | ({"reduce": reduce} if self.slices(sizes)[0] > 1 else {})

    def scratch(self, sizes: Sizes) -> int:
        sums = self.tile_workgroups(sizes) * math.prod(self.tile) * sizes.attrs.rows_per_channel
        return sums if self.slices(sizes)[0] > 1 else 0

    def staged_dtypes(self, problem: Problem[Any]) -> list[str]:
        """A norm may have narrowed the activation to the weight's type."""
        return [problem.attrs.weights(problem.operands)[0].dtype] * 2

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        knobs = super().knobs(problem, target)
        if self.chunk and not target.preferences.pipelines_norm:
            knobs["stages"] = knobs["stages"]._replace(tried=[1])
        return knobs | {"split_k": any_size(self.split_k, SPLITS, MOST_SPLITS, off=1)}


class SplitTerms(LinearKernel, MatrixProduct, frozen=True, kw_only=True):
    """A router's weight as one 16-bit or tf32 term, or as the sum of two."""

    name, patterns, splits_weight = "split_terms", ("router",), True
    rule = "matrix units, with the input channels split to fill the device"
    split_k: int
    stages: int
    warps: int
    split_first: bool | None = None
    """Whether a launch of its own splits a weight into bf16 terms, and not each workgroup."""
    terms: int
    dependent_launch: bool

    def accumulators(self, problem: Problem[Any]) -> int:
        return super().accumulators(problem) * self.terms

    def grid(self, sizes: Sizes) -> Extent:
        return super().grid(sizes)[0] * self.split_k, 1, 1

    def launches(self, sizes: Sizes) -> dict[str, Launch]:
        def over_rows(rows: int, cols: int, width: int) -> Launch:
            kernel = replace(self, tile=(1, width), stages=1)
            return Launch((kernel.tiles(rows, cols), 1, 1), kernel)

        ((tokens, outputs),), launches = self.results(sizes), super().launches(sizes)
        if self.split_first:
            launches = {"split": over_rows(outputs, _inputs(sizes), _SPLIT_AT_ONCE)} | launches
        if self.split_k > 1:
            launches["reduce"] = over_rows(tokens, outputs, _REDUCED_CHANNELS)
        return launches

    def partial_sums(self, sizes: Sizes) -> int:
        """In the scratch buffer, the terms follow them at a multiple of 16 bytes."""
        count = self.split_k * math.prod(self.results(sizes)[0])
        return 4 * ceil_div(count, 4) if self.split_k > 1 else 0

    def scratch(self, sizes: Sizes) -> int:
        terms = math.prod(sizes.shapes["weight"]) if self.split_first else 0
        return self.partial_sums(sizes) + terms

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        knobs = super().knobs(problem, target)
        knobs["split_k"] = any_size(self.split_k, SPLITS, MOST_SPLITS)
        return knobs | ({"split_first": one_of(1, (0, 1), off=0)} if self.split_first else {})


def _inputs(sizes: Sizes) -> int:
    return sizes.shapes["x"][-1]


def _rows_per_channel(problem: Problem[Any]) -> int:
    return getattr(problem.attrs, "rows_per_channel", 1)
