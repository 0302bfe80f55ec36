"""Plans `fused.decode_attention`. Its time is that of reading the visible part of the caches."""

from __future__ import annotations

from functools import partial

from msgspec.structs import asdict, replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.decode_attention import (
    Cache,
    CpuAttention,
    CpuCachedAttention,
    TritonAttention,
)
from opgraft.declarations.families import MATRIX_TILE
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.fused.cached_attention import CachedAttentionAttrs
from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.schedule import Schedule
from opgraft.lowering.plan import (
    TASKS_PER_CORE,
    Plan,
    against_nodes,
    by_tokens,
    cost_benefit,
    for_any_count,
    group_width,
    warps_within,
)
from opgraft.targets.schema import CpuTarget, GpuTarget

_MOST_TOKENS = 16
_WIDEST_HEAD = 512
_MOST_QUERIES = 128
"""On a CPU, their sums stay in the second-level cache."""
_MOST_CHANNELS, _KEY_VECTORS = 1 << 13, 4
"""Of all the queries of a tile, which lie on the stack. And of transposed keys, in a block."""
_BUSY = 0.9
"""The share of the cores' time that is filled well enough. Each further slice has its own cost."""
_CPU_BLOCK, _LEAST_GPU_BLOCK, _GPU_BLOCK, _MOST_SPLITS = 64, 32, 128, 32
_FEW_SPLITS, _MEDIUM_HEADS = 8, 256
"""Past so many slices, longer ones gain more in their sum than they cost with such heads."""
_STAGES = 3
_MASK_BLOCK = 2048
_UNSPLIT = 64
"""A cache this short takes no longer than a second launch, which adds up the slices."""


def plan(problem: Problem[DecodeAttentionAttrs], target: CpuTarget | GpuTarget) -> Plan:
    cache, element_bytes = Cache.of(problem.sizes), problem.operands["values"].element_bytes
    if (tokens := problem.tokens or 0) > _MOST_TOKENS:
        raise CannotRun(f"it has {tokens} tokens, and the kernels are for up to {_MOST_TOKENS}")
    if (width := max(cache.width, cache.value_width)) > _WIDEST_HEAD:
        raise CannotRun(f"its heads have {width} channels, and the kernels take {_WIDEST_HEAD}")
    if isinstance(target, CpuTarget):
        schedule = by_tokens(problem, partial(on_cpu, cache, element_bytes, target), _MOST_TOKENS)
    else:
        on_gpu = partial(_on_gpu, cache, element_bytes, problem.operands["values"].static, target)
        schedule = by_tokens(problem, on_gpu, _MOST_TOKENS)
    # Alone, it would be timed on made-up masks and on copies of its caches.
    return _verdict(schedule, problem, target)._replace(can_be_timed=False)


def _verdict(
    schedule: Schedule, problem: Problem[DecodeAttentionAttrs], target: CpuTarget | GpuTarget
) -> Plan:
    gains = target.preferences.decode_attention
    if problem.tokens is None:
        return Plan(schedule, False, "the token count is not known in advance")
    if problem.copies_to_update:
        return Plan(schedule, False, "its caches are parts of another tensor, and would be copied")
    if any(problem.operands[name].contiguous_axis != 3 for name in ("keys", "values")):
        return Plan(schedule, False, "the channels of its caches are not contiguous in memory")
    what = "launches, and on the unused part of the cache"
    verdict = cost_benefit(
        schedule, gains.saved_us[problem.attrs.dtype], what, problem.call_overhead_us
    )
    return verdict._replace(max_tokens=min(gains.max_tokens, _MOST_TOKENS))


def on_cpu(cache: Cache, element_bytes: int, target: CpuTarget, tokens: int) -> CpuAttention:
    limits, queries = target.limits, cache.sharing * tokens
    register_tokens = _even_part(queries, max(limits.vector_registers // 4, 2))
    tile = register_tokens * _even_part(
        ceil_div(queries, register_tokens), max(_MOST_QUERIES // register_tokens, 1)
    )
    # The registers hold queries x vectors sums, a weight for each query and one value.
    vectors = group_width(limits.vector_registers - register_tokens - 1, register_tokens)

    row_bytes = (cache.width + cache.value_width) * element_bytes
    # A block of both caches stays in the first-level cache, beside the block being prefetched.
    block_k = min(power_of_two_at_most(limits.l1_bytes / (2 * row_bytes)), _CPU_BLOCK)
    tasks = cache.query_tiles(tokens, tile)
    return CpuAttention(
        (tile, cache.value_width),
        lanes=limits.lanes,
        register_tokens=register_tokens,
        register_vectors=_even_part(ceil_div(cache.value_width, limits.lanes), min(vectors, 8)),
        block_k=max(block_k, limits.lanes),
        cache_line_bytes=limits.cache_line_bytes,
        split_k=_fewest_slices(tasks, limits.cores),
        # Each further block of queries takes about as long as reading the row did.
        rows_per_task=ceil_div(target.preferences.task_bytes * register_tokens, row_bytes * tile),
    )


def plan_node(problem: Problem[CachedAttentionAttrs], target: CpuTarget) -> Plan:
    cache, limits = Cache.of_node(problem.sizes), target.limits
    if (width := max(cache.width, cache.value_width)) > _WIDEST_HEAD:
        raise CannotRun(f"its heads have {width} channels, and the kernels take {_WIDEST_HEAD}")
    one = on_cpu(cache._replace(batch=1), problem.operands["values"].element_bytes, target, 1)
    few = CpuCachedAttention(**asdict(one), transposes_keys=False)
    rows = group_width(limits.vector_registers - _KEY_VECTORS, _KEY_VECTORS + 1) + 1
    many = replace(
        few,
        tile=(
            rows * ceil_div(min(_MOST_QUERIES, _MOST_CHANNELS // width), rows),
            cache.value_width,
        ),
        register_tokens=rows,
        register_vectors=min(
            ceil_div(cache.value_width, limits.lanes), (limits.vector_registers - 1) // rows - 1
        ),
        block_k=_KEY_VECTORS * limits.lanes,
        rows_per_task=ceil_div(few.rows_per_task, _KEY_VECTORS),
        transposes_keys=True,
    )
    schedule = for_any_count(problem, [(ceil_div(2 * rows, cache.sharing), few), (None, many)])
    gain = "it reads only the part of the cache that is seen, once for the heads that share it"
    return against_nodes(schedule, target.preferences.onnx.decode_attention, gain)._replace(
        can_be_timed=False
    )


def _fewest_slices(tasks: int, cores: int) -> int:
    def fills_cores(count: int) -> bool:
        return count >= min(_BUSY * cores * ceil_div(count, cores), TASKS_PER_CORE * cores)

    return next(slices for slices in range(1, cores + 1) if fills_cores(tasks * slices))


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def _on_gpu(
    cache: Cache, element_bytes: int, static: bool, target: GpuTarget, tokens: int
) -> TritonAttention:
    limits, preferences = target.limits, target.preferences
    height = min(power_of_two_at_least(cache.sharing * tokens), MATRIX_TILE)
    if cache.query_tiles(tokens, height) * _FEW_SPLITS <= limits.compute_units:
        height = min(height, MATRIX_TILE // 2)  # More workgroups share the queries' prologue.
    tiles, width = cache.query_tiles(tokens, height), sum(cache.padded_widths)
    is_long = cache.length >= 2 * _FEW_SPLITS * _LEAST_GPU_BLOCK
    least = _LEAST_GPU_BLOCK * (1 + (_MEDIUM_HEADS / 2 < width <= _MEDIUM_HEADS and is_long))
    split_k = min(2 * limits.compute_units // tiles, ceil_div(cache.length, least))
    split_k = min(max(split_k, 1), _MOST_SPLITS) if cache.length > _UNSPLIT else 1
    warps, are_short = preferences.warps, cache.length <= split_k * _LEAST_GPU_BLOCK
    if are_short and split_k > _MOST_SPLITS // 2 and tiles * split_k > limits.compute_units:
        # One larger workgroup on each unit leaves fewer slices to add up.
        split_k, warps = ceil_div(split_k, 2), 2 * warps
    # Half of the shared memory is left to the queries and the weights.
    room = min(2 * preferences.stage_bytes, limits.shared_bytes / 2)
    row_bytes, whole_slice = width * element_bytes, ceil_div(cache.length, split_k)
    rows, stages = min(room / row_bytes, power_of_two_at_least(whole_slice), _GPU_BLOCK), 1
    # A long slice is pipelined, in blocks that leave room for two workgroups on a unit.
    staged_rows = limits.shared_bytes / (2 * _STAGES * row_bytes)
    if whole_slice >= _STAGES * rows and staged_rows >= _LEAST_GPU_BLOCK:
        rows, stages = min(rows, staged_rows), min(preferences.stages, _STAGES)
    block_k = max(power_of_two_at_most(rows), MATRIX_TILE)
    return TritonAttention(
        (height, cache.value_width),
        block_k=block_k,
        split_k=min(split_k, ceil_div(cache.length, block_k)) if static else split_k,
        stages=stages,
        warps=warps_within(warps, limits),
        dependent_launch=limits.dependent_launch,
        mask_block=None if static else _MASK_BLOCK,
    )
