"""Gives every tensor a size, and notes what that took for granted."""

from __future__ import annotations

import functools
import math
import re

from xdsl.ir import SSAValue

from opgraft.ir.host import Facts
from opgraft.ir.types import Dim, type_of


class Sizes:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.dynamic: dict[str, int | None] = {}
        """Those asked for so far, each with its traced size if it has one."""

    def of(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self.dynamic:
            self.dynamic[dim] = self._facts.typical_size([dim])
        size = self.dynamic[dim]
        return 1 if size is None else int(size)

    def elements(self, value: SSAValue) -> int:
        return math.prod(map(self.of, type_of(value).shape))

    def bytes(self, value: SSAValue) -> int:
        return self.elements(value) * element_bytes(type_of(value).dtype)


@functools.cache
def element_bytes(dtype: str) -> int:
    """Every type but `bool` has its bits in its name."""
    bits = re.search(r"\d+", dtype)
    return math.ceil(int(bits.group()) / 8) if bits else 1
