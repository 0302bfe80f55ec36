"""Plans linear layers and gated MLPs whose weights are quantised."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from opgraft.common.rounding import ceil_div, power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.kernel import Kernel
from opgraft.declarations.linear.cpu import AddCodes, DotCodes, Int8Rows
from opgraft.declarations.linear.fragments import Codes, fragments_of
from opgraft.declarations.linear.packing import (
    Block,
    code_rows,
    column_block,
    is_along_rows,
    row_block,
    schemes_of,
)
from opgraft.declarations.linear.triton import Gemv, Mma
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.digits import position
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Storage
from opgraft.ir.weights import Quantised
from opgraft.lowering.linear import cpu
from opgraft.lowering.linear.weight import Stacked, weight_of
from opgraft.lowering.plan import (
    Plan,
    against_nodes,
    by_tokens,
    cost_benefit,
    for_any_count,
    warps_within,
)
from opgraft.targets.schema import CpuTarget, GpuTarget

_LONG_ROW = 1024
"""From this many 4-bit codes on, our fp32 products fall behind onnxruntime's of integers."""
_TALLEST = 16
_FEW_TOKENS = 4
"""For a weight that is read element by element. With more, the host's dense copy repays itself."""
_WIDEST_TILE = 64
_SHORT_ROUND = 256
"""Input channels. Many warps with such rounds end at nearly the same time."""


def is_quantised(problem: Problem[Any]) -> bool:
    layers = problem.attrs.layers if isinstance(problem.attrs, LinearAttrs) else ()
    return any(isinstance(layer.format, Quantised) for layer in layers)


def plan(problem: Problem[Any], target: CpuTarget | GpuTarget) -> Plan:
    weight = weight_of(problem)
    if isinstance(target, CpuTarget) and problem.node_by_node:
        ruled, scale = _plan_node(problem, weight, target), problem.operands.get("norm_weight")
        # Half of a norm's weight makes up for what our nodes add to the file.
        dtypes = {scale.constant.dtype} - {scale.dtype} if scale and scale.constant else ()
        storage = tuple(Storage("norm_weight", dtype) for dtype in dtypes)
        return ruled._replace(schedule=replace(ruled.schedule, storage=storage))
    if any(layer.quantizes_x for layer in problem.attrs.layers):
        raise CannotRun("only the kernels for onnxruntime round an activation by its range")
    if isinstance(target, CpuTarget):
        choose, in_vectors = _on_cpu(problem, weight, target)
    else:
        choose, in_vectors = _on_gpu(problem, weight, target)
    schedule, gains = by_tokens(problem, choose, _TALLEST), target.preferences.quantised
    if problem.tokens is None:
        return Plan(schedule, False, "the token count is not known in advance")

    most, rate = gains.max_tokens, gains.saved_us_per_mb
    if kernels := [scheme.host_kernel for scheme, _ in schemes_of(problem) if scheme.host_kernel]:
        most = min(getattr(gains.max_tokens_against_kernel, kernel) for kernel in kernels)
        rate = gains.saved_us_per_mb_against_kernel
        if not (in_vectors and most):
            return Plan(schedule, False, "torch's own kernel for this format is as fast here")
    megabytes = weight.out_features * weight.row_bytes / 1e6
    what = f"{megabytes:.3g} MB of quantised weights" + ", read code by code" * (not in_vectors)
    verdict = cost_benefit(schedule, megabytes * rate, what, problem.call_overhead_us)
    # What torch takes differs a hundredfold between formats, so the rate makes no figure to show.
    return verdict._replace(max_tokens=most if in_vectors else min(most, _FEW_TOKENS), saved_us=0)


def kernels(
    problem: Problem[Any], weight: Stacked, outputs: int, target: CpuTarget | GpuTarget
) -> partial[Kernel]:
    """By token count, for a weight whose tiles start anew after each so many `outputs`."""
    if isinstance(target, CpuTarget):
        return _on_cpu(problem, weight, target)[0]
    return _on_gpu(problem, weight, target, outputs)[0]


def _plan_node(problem: Problem[Any], weight: Stacked, target: CpuTarget) -> Plan:
    """For a host whose nodes take any token count."""
    schemes, limits = schemes_of(problem), target.limits
    layouts = [code_rows(*own) for own in schemes]
    roundings = [
        (layer.quantizes_x, s.allows_int8)
        for layer, (s, _) in zip(problem.attrs.layers, schemes, strict=True)
    ]
    if (
        len({rows and (rows.bits, rows.run, rows.zero) for rows in layouts}) > 1
        or len({*roundings}) > 1
    ):
        raise CannotRun("its weights differ in their types or layouts")
    if not (rows := layouts[0]):
        raise CannotRun("its codes do not lie in rows")
    (must_round, may_round), gains = roundings[0], target.preferences.onnx.quantised
    what = f"it reads {weight.out_features * weight.row_bytes / 1e6:.3g} MB of quantised weights"
    if must_round and any(scheme.group < rows.inputs for scheme, _ in schemes):
        raise CannotRun("its activation has one scale, and its weight one for each group")
    if must_round or may_round:
        ruled = {n: asdict(_dot_codes(weight.by_channel(), target, n)) for n in (1, _FEW_TOKENS)}
        few = [(n, replace(Int8Rows(**own), register_channels=1)) for n, own in ruled.items()]
        schedule = for_any_count(
            problem, [*few, (None, cpu.int8_panels(weight, target, must_round))]
        )
        if rows.bits == 8 and not limits.int8_dot:
            return Plan(
                schedule,
                False,
                "without an int8 dot product, onnxruntime is as fast on 8-bit codes",
            )
        return against_nodes(
            schedule,
            gains,
            f"{what}, and rounds x to 8 bits as the file {'does' if must_round else 'allows'}",
        )
    dot_codes, in_vectors = _on_cpu(problem, weight, target)
    dots = [(tokens, dot_codes(tokens)) for tokens in (1, _FEW_TOKENS) if in_vectors]
    schedule = for_any_count(problem, [*dots, (None, cpu.block_panels(weight, target))])
    is_short = rows.bits < 8 and rows.inputs < _LONG_ROW
    if schemes[0][0].host_kernel == "dequantize" and not is_short:
        why = "onnxruntime rounds x to 8 bits for it unasked, which is faster on a long prompt"
        return Plan(schedule, False, why)
    return against_nodes(schedule, gains, what)


def _on_cpu(
    problem: Problem[Any], weight: Stacked, target: CpuTarget
) -> tuple[partial[Kernel], bool]:
    """Also whether vectors of codes are decoded at once."""
    schemes, lanes = schemes_of(problem), target.limits.lanes
    along_rows = is_along_rows(*schemes[0])
    blocks = [(row_block if along_rows else column_block)(*own, lanes) for own in schemes]
    orders = {block and (block.rows, block.lanes) for block in blocks}
    if len(orders) > 1 or any(is_along_rows(*own) != along_rows for own in schemes):
        raise CannotRun("its weights differ in their types or layouts")
    weight = weight.by_channel()
    choose = (
        partial(_dot_codes, weight, target)
        if along_rows
        else partial(_add_codes, weight, target, blocks[0])
    )
    return choose, all(blocks)


def _dot_codes(weight: Stacked, target: CpuTarget, tokens: int) -> Kernel:
    dense = cpu.dot_rows(weight, target, tokens)
    shared: dict[str, Any] = {name: getattr(dense, name) for name in DotCodes.__struct_fields__}
    # Each row holds a table and a scale beside its sums.
    register_tokens = min(tokens, target.limits.vector_registers // 4)
    channels = min(dense.register_channels, 2)
    tile = dense.tile[0], channels * ceil_div(dense.tile[1], channels)
    shared |= {"register_tokens": register_tokens, "register_channels": channels, "tile": tile}
    return DotCodes(**shared)


def _add_codes(weight: Stacked, target: CpuTarget, block: Block | None, tokens: int) -> Kernel:
    limits, preferences = target.limits, target.preferences
    dense = cpu.dot_rows(weight, target, tokens)
    panel = block.rows if block else 4 * limits.lanes
    streamed = bool(
        block and position(block.layout.cols, block.run) == block.run * panel * block.layout.bits
    )
    # Otherwise as wide as the first-level cache holds sums for, so that reads are long.
    widest = panel if streamed else limits.l1_bytes // (32 * tokens * weight.rows_per_channel)
    channels = cpu.equal_share(weight.out_features, widest, panel, limits.cores)
    return AddCodes(
        (tokens, channels),
        lanes=limits.lanes,
        accumulators=dense.accumulators,
        register_tokens=min(
            tokens, power_of_two_at_most(limits.vector_registers * limits.lanes / (2 * panel))
        ),
        panel_channels=panel,
        cache_line_bytes=dense.cache_line_bytes,
        prefetch_bytes=dense.prefetch_bytes,
        l2_prefetch_bytes=dense.l2_prefetch_bytes,
        tiles_per_task=power_of_two_at_most(preferences.task_bytes / (channels * weight.row_bytes)),
        streamed=streamed,
    )


def _on_gpu(
    problem: Problem[Any], weight: Stacked, target: GpuTarget, outputs: int = 0
) -> tuple[partial[Kernel], bool]:
    """Also whether it runs on the matrix units."""
    if results := Mma.codes(problem, target):
        sides = (
            1 << bit for bit in range(3, _WIDEST_TILE.bit_length()) if not outputs % (1 << bit)
        )
        if fitting := [n for n in sides if all(fragments_of(own, n, 1) for own in results)]:
            return partial(_mma, weight, target, results, fitting), True
    return partial(_gemv, weight, target), False


def _mma(
    weight: Stacked,
    target: GpuTarget,
    results: list[tuple[Codes, ...]],
    sides: list[int],
    tokens: int,
) -> Kernel:
    """Many tiles hide each other's waits, and do best with one long round. Few need more warps."""
    limits, preferences, step = target.limits, target.preferences, results[0][0].step

    def loads(channels: int) -> float:
        plan = fragments_of(results[0], channels, 1)
        return len(plan.loads) / channels if plan else math.inf

    def tiles_per_unit(channels: int) -> float:
        return weight.out_features / (weight.rows_per_channel * channels * limits.compute_units)

    def steps_within(words: float) -> int:
        """Of codes that a thread holds."""
        plans = {n: [fragments_of(own, channels, n) for own in results] for n in (2, 4, 8)}
        fitting = (n for n, own in plans.items() if all(p and p.words <= words for p in own))
        return max(fitting, default=1)

    channels, warps = min(sides, key=lambda side: (loads(side), side)), preferences.warps
    words, are_few = preferences.values_per_thread, tokens <= preferences.vector_tokens
    # More rows share the loads of several tokens.
    while (
        not are_few
        and 2 * channels in sides
        and (rows := channels * weight.rows_per_channel) < _WIDEST_TILE
    ):
        if 2 * rows == _WIDEST_TILE and tiles_per_unit(2 * channels) < 2:
            break
        channels *= 2
    crowding = tiles_per_unit(channels) * (1 if are_few else 2)
    is_one_round = weight.in_features <= steps_within(words) * step * warps
    double_buffer = crowding <= 4 and not (are_few and is_one_round and crowding <= 2)
    steps = steps_within(words if are_few and not double_buffer else words / 2)
    effort = 2 if are_few and results[0][0].decoding == "table" else 1
    if effort > 1 and crowding > 4:  # Decoding is so slow that no other tile hides a wait.
        double_buffer, steps, warps = True, steps_within(words / 2), max(warps // 2, 1)
    elif double_buffer and crowding <= 2:
        warps, steps = 2 * effort * warps, min(steps, max(_SHORT_ROUND // (effort * step), 1))
    warps = warps_within(
        min(warps, power_of_two_at_least(weight.in_features // (steps * step))), limits
    )
    return Mma(
        (tokens, channels),
        steps=steps,
        warps=warps,
        double_buffer=double_buffer,
        dependent_launch=limits.dependent_launch,
        chunk=weight.norm_chunk(target, 1, warps),
    )


def _gemv(weight: Stacked, target: GpuTarget, tokens: int) -> Kernel:
    """Each value takes several loads, so a thread has few of them."""
    tokens, warps = min(tokens, _FEW_TOKENS), warps_within(target.preferences.warps, target.limits)
    channels, threads = 8 // weight.rows_per_channel, warps * target.limits.lanes
    return Gemv(
        (tokens, channels),
        block_k=min(threads, power_of_two_at_least(weight.in_features)),
        fold=1,
        warps=warps,
        dependent_launch=target.limits.dependent_launch,
        chunk=weight.norm_chunk(target, tokens, warps),
    )
