"""The knobs of the C++ kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Variant
from opgraft.lowering.footprint.results import result_sizes
from opgraft.lowering.linear import panels
from opgraft.lowering.problem import Problem
from opgraft.lowering.rounding import ceil_div
from opgraft.lowering.tuning.space import Knob, Knobs, Space, any_size, one_of, powers, with_knobs
from opgraft.targets.schema import CpuTarget

_WIDEST = 1 << 16
_MOST_SLICES = 1 << 10
_BLOCKS = (1, 2, 3, 4, 6, 8, 12)
"""The sides of a block of registers."""


def alternatives(problem: Problem[Any], tokens: int, target: CpuTarget) -> list[Variant]:
    if problem.node_by_node and isinstance(problem.attrs, LinearAttrs):
        table = panels.table(problem, target)
        few = table.variant_for(min(tokens, table.variants[-2].max_tokens or tokens))
        return [few, table.variants[-1]]
    return []


def space_of(start: Variant, problem: Problem[Any], tokens: int, target: CpuTarget) -> Space:
    if start.kernel == "attend":
        return _attention(start, target)
    params, lanes = start.params, target.limits.lanes
    channels = sum(width for _, width in result_sizes(problem, tokens))

    def own(name: str, *values: int) -> dict[str, Knob]:
        return {name: one_of(params[name], values)}

    def scaled(name: str, size: int, most: int) -> dict[str, Knob]:
        sizes = (size // 4, size // 2, size * 2, size * 4)
        return {name: any_size(size, [s for s in sizes if 0 < s <= most], _WIDEST)}

    def space(knobs: dict[str, Knob], steps: Callable[[Knobs], tuple[int, int]]) -> Space:
        """`steps` gives what the sides of a tile must be multiples of."""

        def build(values: Knobs) -> Variant:
            variant = with_knobs(start, values)
            sides = zip(variant.tile, steps(variant.params), strict=True)
            rows, columns = (step * ceil_div(side, step) for side, step in sides)
            sized = {"tile_tokens": rows, "tile_channels": columns}
            if "tiles_per_task" not in knobs:
                in_task = params["tiles_per_task"] * start.tile[1]
                sized["tiles_per_task"] = max(in_task // columns, 1)
            return with_knobs(variant, sized)

        return Space(start.kernel, knobs, build)

    width = scaled("tile_channels", start.tile[1], channels)
    height = scaled("tile_tokens", start.tile[0], 2 * tokens)
    task = scaled("tiles_per_task", params["tiles_per_task"], _WIDEST)
    match start.kernel:
        case "dot_rows":
            tokens_block = own("register_tokens", *(n for n in _BLOCKS if n <= start.tile[0]))
            block = tokens_block | own("register_channels", *_BLOCKS[:-1])
            return space(width | block | _prefetch(start), lambda p: (1, p["register_channels"]))
        case "add_rows":
            return space(width | own("register_rows", 2, 4, 8, 16), lambda p: (1, lanes))
        case "add_panels":
            knobs = width | own("register_tokens", *_BLOCKS) | _prefetch(start)
            return space(knobs, lambda p: (p["register_tokens"], p["panel_channels"]))
        case "block_panels":
            knobs = width | height | {"depth": powers(params["depth"], 32, 1024)}
            return space(knobs, lambda p: (p["register_tokens"], p["panel_channels"]))
        case "conv_pixels":
            block = own("register_tokens", *_BLOCKS[1:]) | own("register_vectors", 1, 2, 3, 4)
            return space(height | block, lambda p: (p["register_tokens"], 1))
        case "norm_rows":
            return space(task | own("accumulators", 1, 2, 4, 8), lambda p: (1, 1))
    return space(task, lambda p: (1, 1))


def _attention(start: Variant, target: CpuTarget) -> Space:
    params, limits = start.params, target.limits
    rows = params["rows_per_task"]
    knobs = {
        "depth": powers(params["depth"], limits.lanes, 256),
        "split_k": any_size(params["split_k"], (1, 2, limits.cores), _MOST_SLICES),
        "rows_per_task": any_size(rows, (ceil_div(rows, 2), 2 * rows, 4 * rows), _WIDEST),
    }
    return Space(start.kernel, knobs, lambda values: with_knobs(start, values))


def _prefetch(start: Variant) -> dict[str, Knob]:
    distances = (256, 512, 1024, 2048, 4096, 8192)
    return {"prefetch_bytes": any_size(start.params["prefetch_bytes"], distances, 1 << 20)}
