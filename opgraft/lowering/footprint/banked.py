"""The footprint of a gated MLP on an engine with banks. Its grid is the token tiles."""

from __future__ import annotations

from typing import Any

from opgraft.ir.schedule import Variant
from opgraft.ir.types import element_bytes
from opgraft.lowering.footprint.base import Footprint, Use
from opgraft.lowering.footprint.results import result_sizes
from opgraft.lowering.problem import Problem
from opgraft.lowering.rounding import ceil_div
from opgraft.targets.schema import BankedTarget


def footprint(
    variant: Variant, problem: Problem[Any], target: BankedTarget, tokens: int
) -> Footprint:
    limits, params = target.limits, variant.params
    buffered = buffer_bytes(variant, problem, target)
    uses = [
        Use("accumulator banks (PSUM)", params["subtiles"] * params["group_width"], limits.banks),
        Use("buffer bytes in a partition (SBUF)", buffered, limits.buffer_bytes_per_partition),
    ]
    return Footprint((1, 1, 1), (variant.grid(tokens, 1), 1, 1), uses)


def buffer_bytes(variant: Variant, problem: Problem[Any], target: BankedTarget) -> int:
    """What one partition holds while a token tile is at work."""
    x, weight, (tokens, channels) = problem.operands["x"], problem.operands["weight"], variant.tile
    ((_, intermediate),) = result_sizes(problem, tokens)
    # Every group reads the whole activation, which lies with its channels across the partitions.
    activation = ceil_div(x.shape[-1] or 1, target.limits.partitions) * tokens * x.element_bytes
    # The gate is drained here, and the up projection multiplies it in place.
    dtypes = (problem.attrs.layers[0].result_dtype, problem.attrs.dtype)
    drained = variant.params["subtiles"] * intermediate * max(element_bytes(t) for t in dtypes)
    weights = target.preferences.weight_buffers * channels * weight.element_bytes
    return activation + drained + weights
