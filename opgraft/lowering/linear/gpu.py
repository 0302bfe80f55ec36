"""Tiles and warps for the Triton kernels."""

from __future__ import annotations

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.families import MATRIX_TILE, VECTOR_BYTES
from opgraft.declarations.linear.triton import DenseMma, Gemm, Gemv
from opgraft.lowering.linear.weight import Stacked
from opgraft.lowering.plan import group_width, warps_within
from opgraft.targets.schema import GpuTarget

TALLEST = 128
"""More tokens get the kernel for this many."""
_WIDE_TILE = 64
_MOST_SPLITS = 32
_MOST_VECTOR_TOKENS = 4
"""Past this, a GEMV is bound by arithmetic, and a taller tile only spills."""
_MOST_STEPS = 7
"""For one token. A longer loop runs faster whole, with its first step only prefetched."""
_MOST_PADDING, _MOST_ROWS, _AT_ONCE = 0.35, 8, 4
"""Of `_in_vectors`: a share of a row, the rows of a workgroup, and the workgroups on a unit."""
_MOST_SPLIT_TOKENS = 64
_FULL = 0.8
"""The share of the compute units that is filled well enough."""
_MOST_HELD_STEPS, _LONG_STEPS = 3, 6
_MANY_WAVES = 16
"""With so many, as an output layer has, the work of each workgroup counts more than its start."""


def kernel(weight: Stacked, target: GpuTarget, tokens: int) -> Gemv | Gemm | DenseMma:
    if 1 < tokens <= MATRIX_TILE and _waits_in_registers(weight, target, tokens):
        return dense_mma(weight, target, tokens)
    few_tokens = tokens <= target.preferences.vector_tokens and weight.k_contiguous
    if few_tokens or not (target.limits.matrix_units and weight.fits_matrix_units):
        return gemv(weight, target, tokens)
    return gemm(weight, target, tokens)


def _waits_in_registers(weight: Stacked, target: GpuTarget, tokens: int) -> bool:
    """A larger weight streams faster through shared memory, and a longer row's norm is slow."""
    preferences = target.preferences
    is_small = weight.out_features * weight.row_bytes <= preferences.register_bytes
    is_short = weight.row_bytes <= preferences.workgroup_bytes / (4 if weight.normed else 1)
    if not (is_small and is_short and weight.k_contiguous and can_mma(weight, target)):
        return False
    # Tall tiles stream faster, unless that takes a launch for the norm or for the slices.
    is_tall = tokens > DenseMma.group
    return not is_tall or weight.normed or gemm(weight, target, MATRIX_TILE).split_k > 1


def can_mma(weight: Stacked, target: GpuTarget) -> bool:
    return weight.fits_matrix_units and bool(DenseMma.architecture(target))


def dense_mma(weight: Stacked, target: GpuTarget, tokens: int) -> DenseMma:
    """Its warps load all of a short row at once. Sixteen rows share the work of a norm."""
    limits, is_tall = target.limits, tokens > DenseMma.group
    fills_device = weight.out_features > (MATRIX_TILE - 1) * limits.compute_units
    is_wide = weight.normed or (is_tall and fills_device) or weight.rows_per_channel > 1
    channels = (MATRIX_TILE if is_wide else DenseMma.group) // weight.rows_per_channel
    steps = 2 if weight.normed and (is_tall or weight.rows_per_channel == 1) else 4
    rounds = power_of_two_at_least(ceil_div(weight.in_features, steps * DenseMma.step))
    warps = warps_within(min(rounds, 4 * target.preferences.warps // (1 + weight.normed)), limits)
    if weight.rows_per_channel > 1:  # So many tiles hide each other's waits.
        warps = min(warps, target.preferences.warps)
    elif not is_wide and weight.out_features * warps > 2 * channels * _rows_at_once(target):
        # With more weights to a thread, all workgroups load before the last kernel ends.
        channels, steps, warps = 2 * channels, 2 * steps, max(warps // 2, 1)
    return DenseMma(
        (max(tokens, DenseMma.group), channels),
        steps=steps,
        warps=warps,
        dependent_launch=limits.dependent_launch,
        chunk=weight.norm_chunk(target, 1, warps),
    )


def has_many_short_rows(weight: Stacked, target: GpuTarget) -> bool:
    """A few such rows take no longer than their launch, whoever runs them."""
    at_once = 2 * target.limits.compute_units * target.preferences.warps_per_unit
    return weight.row_bytes < target.preferences.least_row_bytes and weight.out_features > at_once


def gemv(weight: Stacked, target: GpuTarget, tokens: int) -> Gemv:
    limits, preferences = target.limits, target.preferences
    if _loads_early(weight, target, tokens):
        return _early_gemv(weight, target, tokens)
    tokens = min(tokens, _MOST_VECTOR_TOKENS)
    channels = _rows_to_sum(weight, target, tokens) if weight.k_contiguous else MATRIX_TILE
    channels = max(channels, weight.rows_per_channel, preferences.normed_rows * weight.normed)
    warps, per_thread = preferences.warps, preferences.weights_per_thread
    if channels > tokens:
        warps, per_thread = preferences.narrow_warps, per_thread // 2
    per_thread = power_of_two_at_most(
        min(per_thread, 2 * preferences.values_per_thread / (tokens * channels))
    )
    # Too few tiles to fill the device get more warps each, as far as a row has work for them.
    to_fill = limits.compute_units * preferences.warps_per_unit * channels / weight.out_features
    longest = power_of_two_at_least(weight.in_features)
    vector = weight.count_in(VECTOR_BYTES)
    useful = longest / (limits.lanes * min(per_thread, vector))
    warps = warps_within(min(max(warps, to_fill), useful), limits)
    block_k = min(per_thread * warps * limits.lanes, longest)
    # Several tokens' products take long enough that a row's next loads must hide behind them.
    fills_device = weight.out_features >= 2 * channels * limits.compute_units
    if tokens > 1 and fills_device and per_thread > vector and weight.in_features <= 2 * block_k:
        per_thread //= 2
        block_k = min(per_thread * warps * limits.lanes, longest)
    if not weight.k_contiguous:
        # The compiler may turn a step's products around in shared memory.
        block_k = min(block_k, power_of_two_at_most(limits.shared_bytes / (4 * tokens * channels)))
    crowded = tokens * channels * per_thread > preferences.values_per_thread
    return Gemv(
        (tokens, channels // weight.rows_per_channel),
        block_k=block_k,
        fold=min(vector, block_k) if crowded else 1,
        warps=warps,
        dependent_launch=limits.dependent_launch,
        chunk=weight.norm_chunk(target, tokens, warps),
    )


def _rows_to_sum(weight: Stacked, target: GpuTarget, tokens: int) -> int:
    """One for each token, so that the activation costs no more loads than the weight.

    Fewer only where compute units would stand idle.
    """
    limits, preferences = target.limits, target.preferences
    worth_a_launch = tokens * preferences.workgroup_bytes / weight.row_bytes
    workgroups = limits.compute_units * preferences.warps_per_unit / preferences.narrow_warps
    per_thread = min(ceil_div(weight.in_features, limits.lanes), preferences.weights_per_thread / 2)
    in_registers = preferences.values_per_thread / (tokens * per_thread)
    rows = min(worth_a_launch, weight.out_features / workgroups, in_registers)
    fills_device = power_of_two_at_most(weight.out_features / limits.compute_units)
    return max(power_of_two_at_most(rows), min(tokens, fills_device))


def _stage_bytes(target: GpuTarget) -> float:
    preferences = target.preferences
    return min(preferences.stage_bytes, target.limits.shared_bytes / preferences.stages)


def pipeline(step_bytes: int, length: int, target: GpuTarget) -> tuple[int, int]:
    """The block_k and stages of a matrix product that loads `step_bytes` for each input channel."""
    limits, preferences = target.limits, target.preferences
    block_k = max(power_of_two_at_most(min(_stage_bytes(target) / step_bytes, length)), MATRIX_TILE)
    return block_k, max(min(preferences.stages, limits.shared_bytes // (block_k * step_bytes)), 1)


def even_split(steps: int, most: int) -> int:
    """The most slices of equally many steps, none of which is empty."""
    return ceil_div(steps, ceil_div(steps, most))


def gemm(weight: Stacked, target: GpuTarget, tokens: int) -> Gemm:
    limits, preferences = target.limits, target.preferences
    narrow, wide = MATRIX_TILE * weight.rows_per_channel, _WIDE_TILE * weight.rows_per_channel
    threads = warps_within(preferences.warps, limits) * limits.lanes
    budget = threads * preferences.matrix_values_per_thread // (MATRIX_TILE * narrow)
    tokens = MATRIX_TILE * power_of_two_at_most(min(tokens // MATRIX_TILE, budget))

    def tiled(channels: int, stages: int, warps: int, split_k: int = 1) -> Gemm:
        step_bytes = weight.bytes_of(channels)
        step_bytes += max(weight.bytes_of(tokens), tokens * weight.norm_input_bytes)
        block_k, _ = pipeline(step_bytes, weight.in_features, target)
        # Two small workgroups may start on one unit, and leave another idle.
        is_alone = 1 < split_k <= limits.compute_units / ceil_div(weight.out_features, channels)
        is_long = weight.in_features >= 2 * block_k * stages * split_k
        has_room = (2 * stages + 1) * block_k * step_bytes <= limits.shared_bytes
        if is_alone and is_long and has_room and not weight.normed:
            block_k *= 2
        stages = 1 if weight.normed and not preferences.pipelines_norm else stages
        steps, warps = ceil_div(weight.in_features, block_k), warps_within(warps, limits)
        return Gemm(
            (tokens, channels // weight.rows_per_channel),
            block_k=block_k,
            split_k=even_split(steps, min(split_k, _MOST_SPLITS)),
            stages=min(stages, limits.shared_bytes // (block_k * step_bytes)),
            warps=warps,
            dependent_launch=limits.dependent_launch,
            chunk=weight.norm_chunk(target, tokens, warps),
        )

    tiles = ceil_div(weight.out_features, wide)
    split_k = max(limits.compute_units // tiles, 1)
    if tokens > MATRIX_TILE:
        if split_k > 1 and tiles * split_k < _FULL * limits.compute_units:
            split_k *= 2
        # All token subtiles stay live, and as many channel tiles as the accumulators then allow.
        width = power_of_two_at_most(group_width(budget, tokens // MATRIX_TILE))
        split_k = split_k if tokens <= _MOST_SPLIT_TOKENS and width * narrow >= wide else 1
        return tiled(min(width * narrow, wide), preferences.stages, preferences.warps, split_k)

    # Few long rows would leave most units idle, so several workgroups share each.
    if split_k > 1 and weight.row_bytes > preferences.unsplit_row_bytes:
        return tiled(wide, preferences.stages, preferences.warps, split_k)

    # Narrow tiles keep every unit busy, if all fit in shared memory at once with two buffers each
    # and a row is long enough to use them. Wide tiles load the activation less often.
    narrow_bytes = power_of_two_at_most(_stage_bytes(target))
    tiles_per_unit = ceil_div(weight.out_features, narrow * limits.compute_units)
    buffers = min(limits.shared_bytes // (tiles_per_unit * narrow_bytes), preferences.stages)
    if buffers >= 2 and weight.k_contiguous and narrow * weight.row_bytes >= narrow_bytes:
        return tiled(narrow, buffers + 1, preferences.narrow_warps)
    return tiled(wide, preferences.stages, preferences.warps)


def _loads_early(weight: Stacked, target: GpuTarget, tokens: int) -> bool:
    """Few or short rows need other shapes of workgroup to fill the device."""
    preferences = target.preferences
    enough_rows = weight.out_features >= _rows_at_once(target) / preferences.warps
    long_enough = 4 * weight.row_bytes >= preferences.workgroup_bytes
    few_tokens = tokens <= (1 if weight.normed else 2)
    fits = few_tokens and weight.k_contiguous and enough_rows and long_enough
    return preferences.early_loads and fits


def _early_gemv(weight: Stacked, target: GpuTarget, tokens: int) -> Gemv:
    """With dependent launch, a workgroup loads its first blocks while the kernel before it drains.

    So small workgroups with long blocks keep the memory busy across the boundary.
    """
    preferences, longest = target.preferences, power_of_two_at_least(weight.in_features)
    rows, wanted = max(tokens, weight.rows_per_channel), preferences.warps
    stretch = preferences.workgroup_bytes / weight.bytes_of(2 * tokens)
    step = max(power_of_two_at_most(stretch), 2 * VECTOR_BYTES)
    # With fewer warps each, all of its workgroups start before the last kernel ends.
    all_start = weight.out_features <= _rows_at_once(target)
    is_few = 2 * weight.out_features <= _rows_at_once(target)
    # Over more waves, a row for each workgroup streams up to 7% faster.
    is_long = weight.in_features > step and weight.out_features <= 2 * _rows_at_once(target)
    if tokens == 1 and (weight.normed or is_few or is_long):
        return _in_vectors(weight, target)
    if not all_start and weight.row_bytes < preferences.workgroup_bytes:
        rows = 2
    block_k = min(step, max(longest // 2, step // 2))
    if tokens == 1 and all_start:
        wanted = preferences.narrow_warps
    return Gemv(
        (tokens, rows // weight.rows_per_channel),
        block_k=block_k,
        fold=1,
        warps=warps_within(wanted, target.limits),
        early_load=int(ceil_div(weight.in_features, block_k) <= _MOST_STEPS // tokens),
        dependent_launch=target.limits.dependent_launch,
    )


def _in_vectors(weight: Stacked, target: GpuTarget) -> Gemv:
    """For one token. In a step, each thread loads one vector of each row."""
    limits, preferences, inputs = target.limits, target.preferences, weight.in_features
    vector, warps = weight.count_in(VECTOR_BYTES), warps_within(preferences.warps, limits)
    block_k, rows = warps * limits.lanes * vector, 2
    ends_short = weight.normed and inputs > block_k  # The kernel shortens such a last step.
    while warps > 1 and not ends_short and -inputs % block_k > _MOST_PADDING * inputs:
        warps, block_k = warps // 2, block_k // 2
    waves = weight.out_features / _rows_at_once(target)
    if weight.normed:
        rows = _normed_rows(weight, target)
    elif inputs >= _LONG_STEPS * block_k and (waves <= 1 or _FULL <= waves / 2 <= 1):
        # Twice as much of each row loads early, and no wave of workgroups is left nearly empty.
        block_k, rows, warps = 2 * block_k, 2 * rows, warps_within(2 * warps, limits)
    steps = ceil_div(inputs, block_k)
    early = min(max(preferences.values_per_thread // (rows * vector), 1), 2)
    if ends_short and inputs <= block_k + block_k // 4:
        early = steps
    elif steps == _MOST_HELD_STEPS and warps <= preferences.warps:
        # Where all workgroups start at once, a third step would be the only one to wait for memory.
        if weight.out_features <= _AT_ONCE * rows * limits.compute_units:
            early = steps
        elif weight.norm_passes > 1:  # A row that is not held whole goes through its norms twice.
            early, rows = steps, rows if waves > _MANY_WAVES else min(rows, preferences.normed_rows)
    return Gemv(
        (1, rows // weight.rows_per_channel),
        block_k=block_k,
        fold=vector,
        warps=warps,
        early_load=min(early, steps),
        dependent_launch=limits.dependent_launch,
        chunk=weight.norm_chunk(target, 1, warps),
    )


def _normed_rows(weight: Stacked, target: GpuTarget) -> int:
    """Each workgroup computes the norms anew, so it takes more rows."""
    preferences = target.preferences
    least = power_of_two_at_most(2 * preferences.workgroup_bytes / weight.row_bytes)
    rows = max(least, preferences.normed_rows) * power_of_two_at_most(weight.norm_passes)
    is_light = weight.norm_passes == weight.rows_per_channel == 1
    if is_light and weight.out_features <= _AT_ONCE * _rows_at_once(target):
        rows = min(rows, _MOST_ROWS) // 2
    fills_device = power_of_two_at_most(weight.out_features / (2 * target.limits.compute_units))
    return max(min(rows, fills_device, _MOST_ROWS), 2)


def _rows_at_once(target: GpuTarget) -> int:
    """With a warp for each."""
    return target.limits.compute_units * target.preferences.warps_per_unit
