"""The footprint of a Triton kernel.

Its shared memory is what it stages. The compiler may add a little for layouts.
"""

from __future__ import annotations

from typing import Any

from opgraft.ir.schedule import Variant
from opgraft.lowering.decode_attention.cache import cache_of
from opgraft.lowering.decode_attention.gpu import row_bytes
from opgraft.lowering.footprint.base import Extent, Footprint, Use, on_axes
from opgraft.lowering.footprint.results import result_sizes, rows_per_channel
from opgraft.lowering.problem import Problem
from opgraft.lowering.rounding import ceil_div, power_of_two_at_least
from opgraft.targets.schema import GpuTarget


def footprint(variant: Variant, problem: Problem[Any], target: GpuTarget, tokens: int) -> Footprint:
    limits, params = target.limits, variant.params
    threads = limits.lanes * params["warps"]
    workgroup: Extent
    if variant.kernel == "wave_split_k":
        workgroup, grid = (limits.lanes, params["warps"], 1), (params["workgroups"], 1, 1)
    elif variant.kernel == "attend":
        tiles = cache_of(problem).query_tiles(tokens, variant.tile[0])
        workgroup, grid = (threads, 1, 1), (tiles * params["split_k"], 1, 1)
    else:
        whole_rows = variant.kernel in ("norm_rows", "rotate_rows")
        sizes = result_sizes(problem, tokens)
        tiles = sum(variant.grid(rows, 1 if whole_rows else width) for rows, width in sizes)
        workgroup, grid = (threads, 1, 1), (tiles * params.get("split_k", 1), 1, 1)
    sums = ceil_div(live_sums(variant, problem), threads)
    uses = [
        Use("threads in a workgroup", threads, limits.threads_per_workgroup),
        *on_axes("workgroups", grid, limits.workgroup_counts),
        Use("bytes of shared memory", _staged_bytes(variant, problem, tokens), limits.shared_bytes),
        Use("registers for a thread's sums", sums, limits.registers_per_thread),
    ]
    return Footprint(workgroup, grid, uses)


def live_sums(variant: Variant, problem: Problem[Any]) -> int:
    """The fp32 accumulators of one workgroup."""
    params, (tokens, channels) = variant.params, variant.tile
    match variant.kernel:
        case "norm_rows":
            return tokens * params["chunk"]
        case "rotate_rows":
            return tokens * channels
        case "attend":
            return tokens * (power_of_two_at_least(channels) + params["depth"])
    partial_sums = params["depth"] // params["fold"] if "fold" in params else params.get("terms", 1)
    return tokens * channels * rows_per_channel(problem) * partial_sums


def _staged_bytes(variant: Variant, problem: Problem[Any], tokens: int) -> int:
    params, x, weight = variant.params, problem.operands["x"], problem.operands.get("weight")
    if variant.kernel == "wave_split_k":
        elements = min(tokens, variant.tile[0]) * (x.shape[-1] or 1)
        return min(elements, params["stage_elements"]) * x.element_bytes
    if variant.kernel == "attend":
        return params["stages"] * params["depth"] * row_bytes(cache_of(problem))
    if not weight or "stages" not in params:
        return 0
    x_bytes, weight_bytes = x.element_bytes, weight.element_bytes
    if variant.kernel == "matrix_units":
        x_bytes = weight_bytes  # A norm may have narrowed it.
    rows = variant.tile[1] * rows_per_channel(problem)
    return params["stages"] * params["depth"] * (variant.tile[0] * x_bytes + rows * weight_bytes)
