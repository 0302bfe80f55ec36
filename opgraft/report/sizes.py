"""Gives every tensor a size, and notes what that took for granted."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from opgraft.ir.host import Facts
from opgraft.ir.types import Dim, element_bytes, type_of


class Sizes:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.dynamic: dict[str, int | None] = {}
        """Those asked for so far, each with its traced size if it has one."""

    def of(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if not isinstance(dim, str):
            return int(dim.evaluate(self.of))
        if dim not in self.dynamic:
            self.dynamic[dim] = self._facts.typical_size([dim])
        size = self.dynamic[dim]
        return 1 if size is None else int(size)

    def elements(self, value: SSAValue) -> int:
        return math.prod(map(self.of, type_of(value).shape))

    def bytes(self, value: SSAValue) -> int:
        return self.elements(value) * element_bytes(type_of(value).dtype)
