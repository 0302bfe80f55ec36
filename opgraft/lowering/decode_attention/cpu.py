"""Tiles for the C++ kernel. A tile is some of the queries that share one head of the caches."""

from __future__ import annotations

import math

from opgraft.ir.schedule import Variant
from opgraft.lowering.accumulators import group_width
from opgraft.lowering.decode_attention.cache import Cache
from opgraft.lowering.rounding import ceil_div, power_of_two_at_most
from opgraft.targets.schema import CpuTarget

_MOST_QUERIES = 128
"""Their sums stay in the second-level cache."""
_DEEPEST = 64
_TASKS_PER_CORE = 8
"""With this many, it hardly matters that they cannot be shared out evenly."""


def variant(cache: Cache, target: CpuTarget, tokens: int) -> Variant:
    limits, queries = target.limits, cache.sharing * tokens
    register_tokens = _even_part(queries, max(limits.vector_registers // 4, 2))
    tile = register_tokens * _even_part(
        ceil_div(queries, register_tokens), max(_MOST_QUERIES // register_tokens, 1)
    )
    # The registers hold queries x vectors sums, a weight for each query and one value.
    vectors = group_width(limits.vector_registers - register_tokens - 1, register_tokens)
    row_bytes = (cache.width + cache.value_width) * cache.element_bytes
    # A block of both caches stays in the first-level cache, beside the block being prefetched.
    depth = min(power_of_two_at_most(limits.l1_bytes / (2 * row_bytes)), _DEEPEST)
    # Each further block of queries takes about as long as reading the row did.
    rows_per_task = ceil_div(target.preferences.task_bytes * register_tokens, row_bytes * tile)
    tasks = cache.query_tiles(tokens, tile)
    even = limits.cores // math.gcd(limits.cores, tasks)
    params = {
        "lanes": limits.lanes,
        "register_tokens": register_tokens,
        "register_vectors": _even_part(ceil_div(cache.value_width, limits.lanes), min(vectors, 8)),
        "depth": max(depth, limits.lanes),
        "cache_line_bytes": limits.cache_line_bytes,
        "split_k": min(even, ceil_div(_TASKS_PER_CORE * limits.cores, tasks)),
        "rows_per_task": rows_per_task,
    }
    return Variant("attend", (tile, cache.value_width), params)


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))
