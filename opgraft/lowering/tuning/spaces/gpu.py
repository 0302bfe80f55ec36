"""The knobs of the Triton kernels. Every side of a Triton block is a power of two."""

from __future__ import annotations

from typing import Any

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.fused.router import RouterAttrs
from opgraft.ir.schedule import Variant
from opgraft.lowering.decode_attention.cache import cache_of
from opgraft.lowering.footprint.gpu import live_sums
from opgraft.lowering.footprint.results import result_sizes, rows_per_channel
from opgraft.lowering.linear import gpu, wave_split
from opgraft.lowering.linear.weight import weight_of
from opgraft.lowering.problem import MATRIX_TILE, VECTOR_BYTES, Problem
from opgraft.lowering.rounding import ceil_div, power_of_two_at_least
from opgraft.lowering.router import terms
from opgraft.lowering.tuning.space import Knobs, Space, any_size, one_of, powers, with_knobs
from opgraft.targets.schema import GpuTarget
from opgraft.targets.schema.gpu import WaveTile

_MOST_VECTOR_TOKENS = 8
"""With more, multiplying and summing is never the faster."""
_SLICES, _MOST_SLICES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64), 256


def alternatives(problem: Problem[Any], tokens: int, target: GpuTarget) -> list[Variant]:
    if not isinstance(problem.attrs, LinearAttrs):
        return []
    weight, rounded = weight_of(problem), power_of_two_at_least(tokens)
    found = [gpu.multiply_sum(weight, target, rounded)] if tokens <= _MOST_VECTOR_TOKENS else []
    if isinstance(problem.attrs, RouterAttrs):
        if terms.can_run(problem, target):
            found.append(terms.variant(problem, target, min(rounded, terms.MOST_TOKENS)))
    elif target.limits.matrix_units and weight.fits_matrix_units:
        found.append(gpu.matrix_units(weight, target, min(rounded, gpu.TALLEST)))
    return found


def space_of(start: Variant, problem: Problem[Any], tokens: int, target: GpuTarget) -> Space:
    match start.kernel:
        case "wave_split_k":
            return _wave_split(start, problem, target)
        case "multiply_sum":
            return _multiply_sum(start, problem, target)
        case "norm_rows" | "rotate_rows":
            return _whole_rows(start, problem, tokens, target)
        case "attend":
            return _attend(start, problem)
    return _matrix_product(start, problem, tokens, target)


def _attend(start: Variant, problem: Problem[Any]) -> Space:
    params, length = start.params, cache_of(problem).length
    knobs = {
        "depth": powers(params["depth"], MATRIX_TILE, 256),
        "warps": powers(params["warps"], 2, 8),
        "split_k": any_size(params["split_k"], _SLICES, _MOST_SLICES),
    }

    def worth_trying(variant: Variant) -> bool:
        return variant.params["split_k"] <= ceil_div(length, variant.params["depth"])

    return Space(start.kernel, knobs, lambda values: with_knobs(start, values), worth_trying)


def _wave_split(start: Variant, problem: Problem[Any], target: GpuTarget) -> Space:
    rule = target.preferences.wave_split
    assert rule is not None

    def build(knobs: Knobs) -> Variant:
        return wave_split.variant(problem, WaveTile(start.tile[0], **knobs), rule, target)

    knobs = {name: powers(start.params[name], 1, 8) for name in ("rows_per_wave", "unroll")}
    return Space(start.kernel, knobs, build)


def _multiply_sum(start: Variant, problem: Problem[Any], target: GpuTarget) -> Space:
    weight, params = weight_of(problem), start.params
    longest = power_of_two_at_least(weight.in_features)
    knobs = {
        "tile_channels": powers(start.tile[1], 1, 32),
        "depth": powers(params["depth"], 32, 16384),
        "warps": powers(params["warps"], 1, 16),
        "fold": one_of(params["fold"], (1, VECTOR_BYTES // weight.element_bytes)),
    }

    if "early_load" in params:
        knobs["early_load"] = one_of(params["early_load"], (0, 1))

    def build(values: Knobs) -> Variant:
        return with_knobs(start, {**values, "fold": min(values["fold"], values["depth"])})

    def worth_trying(variant: Variant) -> bool:
        depth, threads = variant.params["depth"], variant.params["warps"] * target.limits.lanes
        loaded = depth * variant.tile[1] * weight.rows_per_channel / threads
        sums = live_sums(variant, problem) / threads
        return depth <= longest and 8 <= loaded <= 128 and sums <= 128

    return Space(start.kernel, knobs, build, worth_trying)


def _matrix_product(start: Variant, problem: Problem[Any], tokens: int, target: GpuTarget) -> Space:
    params, x = start.params, problem.operands["x"]
    inputs = x.shape[1 if start.kernel == "conv_pixels" else -1] or 1
    outputs = max(width for _, width in result_sizes(problem, tokens))
    knobs = {
        "tile_tokens": powers(start.tile[0], MATRIX_TILE, 256),
        "tile_channels": powers(start.tile[1], MATRIX_TILE, 256),
        "depth": powers(params["depth"], MATRIX_TILE, 1024),
        "warps": powers(params["warps"], 1, 8),
        "stages": one_of(params["stages"], range(1, 7)),
    }
    if "chunk" in params and not target.preferences.pipelines_norm:
        knobs["stages"] = knobs["stages"]._replace(tried=[1])
    if "split_k" in params:
        knobs["split_k"] = any_size(params["split_k"], _SLICES, _MOST_SLICES)
    if params.get("split_first"):
        knobs["split_first"] = one_of(1, (0, 1))

    def worth_trying(variant: Variant) -> bool:
        chosen = variant.params
        sides = zip((*variant.tile, chosen["depth"]), (tokens, outputs, inputs), strict=True)
        fits = all(side <= max(power_of_two_at_least(size), MATRIX_TILE) for side, size in sides)
        steps = ceil_div(inputs, chosen["depth"])
        sums = live_sums(variant, problem) / (chosen["warps"] * target.limits.lanes)
        least = rows_per_channel(problem) * 2
        in_use = chosen.get("split_k", 1) <= steps and chosen["stages"] <= steps + 1
        return fits and in_use and least <= sums <= 128

    def build(values: Knobs) -> Variant:
        built = with_knobs(start, values)
        same_params = all(built.params[name] == params[name] for name in ("warps", "depth"))
        if built.tile != start.tile or not same_params:
            built.params.pop("most_registers", None)  # It suits one size of workgroup.
        return built

    return Space(start.kernel, knobs, build, worth_trying)


def _whole_rows(start: Variant, problem: Problem[Any], tokens: int, target: GpuTarget) -> Space:
    knobs = {
        "tile_tokens": powers(start.tile[0], 1, 128),
        "warps": powers(start.params["warps"], 1, 16),
    }
    if "chunk" in start.params:
        knobs["chunk"] = powers(start.params["chunk"], 64, 32768)

    def worth_trying(variant: Variant) -> bool:
        values = live_sums(variant, problem) / (variant.params["warps"] * target.limits.lanes)
        chunk, width = variant.params.get("chunk", 1), power_of_two_at_least(start.tile[1])
        whole = "chunk" not in variant.params or width // 4 <= chunk <= width
        return whole and variant.tile[0] <= power_of_two_at_least(tokens) and 2 <= values <= 64

    return Space(start.kernel, knobs, lambda values: with_knobs(start, values), worth_trying)
