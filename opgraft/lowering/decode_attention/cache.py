"""What planning needs to know about an attention's caches."""

from __future__ import annotations

from typing import NamedTuple

from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.lowering.problem import Problem


class Cache(NamedTuple):
    batch: int
    groups: int
    sharing: int
    """The query heads in a group, which read one head of the caches."""
    length: int
    width: int
    value_width: int
    element_bytes: int


def cache_of(problem: Problem[DecodeAttentionAttrs]) -> Cache:
    """A size that is not known counts as 1."""
    x, values = problem.operands["x"], problem.operands["values"]
    sizes = (*x.shape, *problem.attrs.heads_first(values.shape)[1:])
    batch, heads, _, width, groups, length, value_width = (size or 1 for size in sizes)
    return Cache(batch, groups, heads // groups, length, width, value_width, values.element_bytes)
