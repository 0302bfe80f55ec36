"""The kernels that choose experts. A tile is one token's logits."""

from __future__ import annotations

from typing import Any

from opgraft.common.rounding import power_of_two_at_least
from opgraft.declarations.families import CpuKernel, TritonKernel
from opgraft.declarations.kernel import Extent, Kernel
from opgraft.declarations.problem import Problem, Sizes


class _Routing(Kernel, frozen=True, kw_only=True):
    patterns, rule = ("routing",), "one token's logits, in registers"

    def grid(self, sizes: Sizes) -> Extent:
        return sizes.tokens, 1, 1


class CpuRouting(_Routing, CpuKernel, frozen=True, kw_only=True):
    name, at_run_time = "choose_experts", ("tile_channels",)

    def registers(self) -> int:
        return 4


class TritonRouting(_Routing, TritonKernel, frozen=True, kw_only=True):
    name = "choose_experts"
    warps: int
    dependent_launch: bool

    def accumulators(self, problem: Problem[Any]) -> int:
        return power_of_two_at_least(self.tile[1])
