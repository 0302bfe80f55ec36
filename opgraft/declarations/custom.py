"""The kernel of a user's pattern: a Python function, with parameters that its planner names."""

from __future__ import annotations

from typing import Any, Self

from opgraft.declarations.kernel import Kernel, Use
from opgraft.declarations.problem import Problem, Sizes
from opgraft.ir.schedule import UNTILED, Variant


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
