"""The kernels of `rms_norm` and `rope`. A tile spans whole rows, whatever their width."""

from __future__ import annotations

import math
from typing import Any

from opgraft.common.rounding import ceil_div, power_of_two_at_least
from opgraft.declarations.families import CpuTiles, TritonKernel, WgslKernel
from opgraft.declarations.kernel import Extent, Kernel, Knob, one_of, powers
from opgraft.declarations.problem import Problem, Sizes
from opgraft.ir.fused.rope import tensor_names
from opgraft.targets.schema import CpuTarget, GpuTarget


class _WholeRows(Kernel, frozen=True):
    rule = "whole rows"

    def grid(self, sizes: Sizes) -> Extent:
        return sum(self.tiles(rows) for rows, _ in self.results(sizes)), 1, 1


class _TritonRows(_WholeRows, TritonKernel, frozen=True):
    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        return {"tile_tokens": powers(self.tile[0], 1, 128), "warps": powers(self.warps, 1, 16)}

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        values = self.accumulators(problem) / self.threads(target)
        return self.tile[0] <= power_of_two_at_least(problem.sizes.tokens) and 2 <= values <= 64


class CpuNorm(_WholeRows, CpuTiles, frozen=True, kw_only=True):
    name, patterns = "norm_rows", ("rms_norm", "centred_norm")
    accumulators: int
    tiles_per_task: int

    def registers(self) -> int:
        return self.accumulators + 1

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        sums = one_of(self.accumulators, (1, 2, 4, 8))
        return super().knobs(problem, target) | {"accumulators": sums}


class TritonNorm(_TritonRows, frozen=True, kw_only=True):
    name, patterns = "norm_rows", ("rms_norm", "centred_norm")
    chunk: int
    """A row of at most this stays in registers. A longer one is read twice."""
    warps: int
    dependent_launch: bool

    def accumulators(self, problem: Problem[Any]) -> int:
        return self.tile[0] * self.chunk

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        return super().knobs(problem, target) | {"chunk": powers(self.chunk, 64, 32768)}

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        width = power_of_two_at_least(self.tile[1])
        return width // 4 <= self.chunk <= width and super().worth_trying(problem, target)


class WgslNorm(_WholeRows, WgslKernel, frozen=True, kw_only=True):
    name, patterns = "norm_rows", ("rms_norm",)
    max_workgroups: int
    buffer_bytes: int

    def grid(self, sizes: Sizes) -> Extent:
        return self.folded(sizes.tokens)

    def shared_quads(self, sizes: Sizes) -> int:
        return self.workgroup_x


class _Rope(Kernel, frozen=True):
    patterns = ("rope",)

    def results(self, sizes: Sizes) -> list[tuple[int, int]]:
        first, *others = (sizes.shapes[name] for name, _ in tensor_names(sizes.attrs))
        return [(sizes.tokens, first[-1]), *((math.prod(s[:-1]), s[-1]) for s in others)]


class CpuRope(_Rope, _WholeRows, CpuTiles, frozen=True, kw_only=True):
    name = "rotate_rows"
    tiles_per_task: int

    def registers(self) -> int:
        return 6


class TritonRope(_Rope, _TritonRows, frozen=True, kw_only=True):
    name = "rotate_rows"
    warps: int
    dependent_launch: bool

    def accumulators(self, problem: Problem[Any]) -> int:
        return self.tile[0] * self.tile[1]


class WgslRope(_Rope, WgslKernel, frozen=True, kw_only=True):
    name, rule = "rotate_quads", "four channels for each thread"
    max_workgroups: int
    buffer_bytes: int

    def grid(self, sizes: Sizes) -> Extent:
        return self.folded(ceil_div(super().grid(sizes)[0], self.workgroup_x))
