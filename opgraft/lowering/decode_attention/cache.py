"""What planning needs to know about an attention's caches."""

from __future__ import annotations

from typing import NamedTuple

from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.lowering.problem import Problem
from opgraft.lowering.rounding import ceil_div


class Cache(NamedTuple):
    batch: int
    groups: int
    sharing: int
    """The query heads in a group, which read one head of the caches."""
    length: int
    width: int
    value_width: int
    element_bytes: int

    def query_tiles(self, tokens: int, height: int) -> int:
        """Over all groups. A tile holds queries of only one."""
        return self.batch * self.groups * ceil_div(self.sharing * tokens, height)


def cache_of(problem: Problem[DecodeAttentionAttrs]) -> Cache:
    """A size that is not known counts as 1."""
    x, values = problem.operands["x"], problem.operands["values"]
    sizes = (*x.shape, *problem.attrs.heads_first(values.shape)[1:])
    batch, heads, _, width, groups, length, value_width = (size or 1 for size in sizes)
    return Cache(batch, groups, heads // groups, length, width, value_width, values.element_bytes)
