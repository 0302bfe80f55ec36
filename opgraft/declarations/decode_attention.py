"""The kernels of a decode attention. A tile is some of the queries that share one KV head."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from msgspec import field
from msgspec.structs import replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least
from opgraft.declarations.families import (
    MATRIX_TILE,
    MOST_SPLITS,
    SPLITS,
    WIDEST,
    CpuKernel,
    TritonKernel,
)
from opgraft.declarations.kernel import Extent, Kernel, Knob, Launch, any_size, one_of, powers
from opgraft.declarations.problem import Problem, Sizes
from opgraft.targets.schema import CpuTarget, GpuTarget
from opgraft.targets.schema.common import Count

_RULE = "the queries that share a head of the caches, over a slice of them"
_SLICE_EXTRA = 4
"""After a slice's sums come its top score and its total, padded so that rows stay aligned."""


class Cache(NamedTuple):
    batch: int
    groups: int
    sharing: int
    """The query heads in a group, which read one KV head."""
    length: int
    width: int
    value_width: int

    @classmethod
    def of(cls, sizes: Sizes) -> Cache:
        batch, heads, _, width = sizes.shapes["x"]
        _, groups, length, value_width = sizes.attrs.heads_first(sizes.shapes["values"])
        return cls(batch, groups, heads // groups, length, width, value_width)

    @classmethod
    def of_node(cls, sizes: Sizes) -> Cache:
        """Of a `cached_attention`."""
        attrs, batch, length = sizes.attrs, sizes.shapes["x"][0], sizes.shapes["keys"][2]
        return cls(
            batch, attrs.groups, attrs.heads // attrs.groups, length, attrs.width, attrs.value_width
        )

    def query_tiles(self, tokens: int, height: int) -> int:
        """Over all groups. A tile holds queries of only one."""
        return self.batch * self.groups * ceil_div(self.sharing * tokens, height)

    @property
    def padded_widths(self) -> list[int]:
        """Of a key and of a value, as the Triton kernel pads them."""
        return [max(power_of_two_at_least(n), MATRIX_TILE) for n in (self.width, self.value_width)]

    @property
    def slice_width(self) -> int:
        return self.padded_widths[1] + _SLICE_EXTRA


class _Attention(Kernel, frozen=True, kw_only=True):
    patterns: ClassVar[tuple[str, ...]] = ("decode_attention", "decode_cross_attention")
    rule, on_matrix_units = _RULE, True
    if TYPE_CHECKING:
        split_k: int

    def grid(self, sizes: Sizes) -> Extent:
        return Cache.of(sizes).query_tiles(sizes.tokens, self.tile[0]) * self.split_k, 1, 1


class CpuAttention(_Attention, CpuKernel, frozen=True, kw_only=True):
    name, at_run_time = "attend", ("split_k", "rows_per_task")
    register_tokens: int
    register_vectors: int
    block_k: int = field(name="depth")
    cache_line_bytes: int
    split_k: Count
    rows_per_task: Count

    def registers(self) -> int:
        """The sums, a weight for each query, and one value."""
        return self.register_tokens * (self.register_vectors + 1) + 1

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        rows = self.rows_per_task
        return {
            "block_k": powers(self.block_k, self.lanes, 256),
            "split_k": any_size(self.split_k, (1, 2, target.limits.cores), 1 << 10),
            "rows_per_task": any_size(rows, (ceil_div(rows, 2), 2 * rows, 4 * rows), WIDEST),
        }


class CpuCachedAttention(CpuAttention, frozen=True, kw_only=True):
    name, patterns = "attend_cached", ("cached_attention",)
    transposes_keys: bool
    """Whether there are enough queries to repay that."""

    def grid(self, sizes: Sizes) -> Extent:
        return Cache.of_node(sizes).query_tiles(sizes.tokens, self.tile[0]), 1, 1

    def knobs(self, problem: Problem[Any], target: CpuTarget) -> dict[str, Knob]:
        """Its time follows from the values of its operands, which the tuner does not make up."""
        return {}


class TritonAttention(_Attention, TritonKernel, frozen=True, kw_only=True):
    name = "attend"
    block_k: int = field(name="depth")
    split_k: int
    stages: int
    warps: int
    dependent_launch: bool
    mask_block: Count | None = None
    """How much of a row of the mask it reads at once, so that one binary serves any length."""

    def launches(self, sizes: Sizes) -> dict[str, Launch]:
        """A second launch adds up the slices, with a workgroup for each query."""
        cache, launches = Cache.of(sizes), super().launches(sizes)
        if self.split_k > 1:
            warps = power_of_two_at_least(ceil_div(self.split_k * cache.padded_widths[1], 1024))
            adding = replace(self, stages=1, warps=min(warps, self.warps))
            launches["reduce"] = Launch((cache.query_tiles(sizes.tokens, 1), 1, 1), adding)
        return launches

    def scratch(self, sizes: Sizes) -> int:
        cache, slices = Cache.of(sizes), self.split_k if self.split_k > 1 else 0
        return cache.query_tiles(sizes.tokens, 1) * slices * cache.slice_width

    def accumulators(self, problem: Problem[Any]) -> int:
        return self.tile[0] * (power_of_two_at_least(self.tile[1]) + self.block_k)

    def shared_bytes(self, problem: Problem[Any]) -> int:
        row = sum(Cache.of(problem.sizes).padded_widths) * problem.operands["values"].element_bytes
        return self.stages * self.block_k * row

    def knobs(self, problem: Problem[Any], target: GpuTarget) -> dict[str, Knob]:
        return {
            "block_k": powers(self.block_k, MATRIX_TILE, 256),
            "warps": powers(self.warps, 2, 8),
            "stages": one_of(self.stages, (1, 3), off=1),
            "split_k": any_size(self.split_k, SPLITS, MOST_SPLITS),
        }

    def worth_trying(self, problem: Problem[Any], target: GpuTarget) -> bool:
        return self.split_k <= ceil_div(Cache.of(problem.sizes).length, self.block_k)
