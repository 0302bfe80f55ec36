"""The footprint of a C++ kernel. Its workgroup is one thread, and its grid is the tiles."""

from __future__ import annotations

from typing import Any

from opgraft.ir.schedule import Variant
from opgraft.lowering.decode_attention.cache import cache_of
from opgraft.lowering.footprint.base import Footprint, Use
from opgraft.lowering.footprint.results import result_sizes, rows_per_channel
from opgraft.lowering.problem import Problem
from opgraft.lowering.rounding import ceil_div
from opgraft.targets.schema import CpuTarget

STRIP_VECTORS = 2
"""The width of the strips that a panel is multiplied in."""
_STACK_BYTES = 1 << 19
"""A tile's sums lie on the stack of one of the host's threads."""
_WHOLE_ROWS = ("conv_pixels", "norm_rows", "rotate_rows")


def footprint(variant: Variant, problem: Problem[Any], target: CpuTarget, tokens: int) -> Footprint:
    uses = [Use("vector registers", _registers(variant), target.limits.vector_registers)]
    if variant.kernel == "attend":
        tiles = cache_of(problem).query_tiles(tokens, variant.tile[0])
        return Footprint((1, 1, 1), (tiles * variant.params["split_k"], 1, 1), uses)
    sizes = result_sizes(problem, tokens)
    if variant.kernel in _WHOLE_ROWS:
        tiles = sum(variant.grid(rows, 1) for rows, _ in sizes)
    else:
        # The layers' channels are numbered one after another.
        step = variant.params.get("panel_channels", 1)
        tiles = variant.grid(tokens, sum(step * ceil_div(width, step) for _, width in sizes))
        sums = 4 * variant.tile[0] * variant.tile[1] * rows_per_channel(problem)
        uses.append(Use("bytes of sums on the stack", sums, _STACK_BYTES))
    return Footprint((1, 1, 1), (tiles, 1, 1), uses)


def _registers(variant: Variant) -> int:
    params = variant.params
    match variant.kernel:
        case "add_rows":
            return params["register_rows"] + 2
        case "norm_rows":
            return params["accumulators"] + 1
        case "rotate_rows":
            return 6
        case "attend":
            # The sums, a weight for each query, and one value.
            return params["register_tokens"] * (params["register_vectors"] + 1) + 1
    # The sums, a weight for each of their columns, and one activation.
    columns = params.get("register_channels") or params.get("register_vectors", STRIP_VECTORS)
    return (params["register_tokens"] + 1) * columns + 1
