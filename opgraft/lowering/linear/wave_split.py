"""Wave-split-K: the lanes of a wave share out its weight rows, and workgroups are persistent.

Workgroup g computes the channel tiles g, g + workgroups, and so on. A tile has `rows_per_wave` rows
for each wave.
"""

from __future__ import annotations

from typing import Any

from opgraft.declarations.families import VECTOR_BYTES
from opgraft.declarations.kernel import Kernel
from opgraft.declarations.linear.triton import WaveSplitK
from opgraft.declarations.problem import Problem
from opgraft.lowering.linear import gpu
from opgraft.lowering.linear.weight import Stacked, unknown_gain
from opgraft.lowering.plan import Plan, by_tokens, warps_within
from opgraft.targets.schema import GpuTarget
from opgraft.targets.schema.gpu import WaveSplit, WaveTile

_BF16_BYTES = 2
_LOAD = VECTOR_BYTES // _BF16_BYTES
"""The input channels that a lane reads at once."""


def plan(problem: Problem[Any], weight: Stacked, rule: WaveSplit, target: GpuTarget) -> Plan:
    """What it cannot run gets the general kernels, which the default policy does not choose."""
    cannot = _cannot(problem, weight, rule, target)

    def kernel(tokens: int) -> Kernel:
        tile = next((tile for tile in rule.tiles if tokens <= tile.max_tokens), None)
        if tile and not cannot:
            return _kernel(problem, tile, rule, target)
        return gpu.kernel(weight, target, tokens)

    schedule = by_tokens(problem, kernel, gpu.TALLEST)
    if reason := unknown_gain(problem):
        return Plan(schedule, False, reason)
    if fault := cannot or _should_not(weight, rule):
        return Plan(schedule, False, f"wave-split-K {fault}")
    reason = f"it is in the range of wave-split-K: up to {rule.max_in_features} input channels"
    return Plan(schedule, True, reason, rule.tiles[-1].max_tokens)


def _cannot(
    problem: Problem[Any], weight: Stacked, rule: WaveSplit, target: GpuTarget
) -> str | None:
    """Why the kernel is not able to run the problem, unless it is too many tokens."""
    attrs, operands = problem.attrs, problem.operands
    (layer, *siblings), x, addend = attrs.layers, operands["x"], operands.get("addend")
    if not target.limits.bf16_dot:
        return "needs a bf16 dot instruction, which the target lacks"
    if {layer.dtype, *(operand.dtype for operand in operands.values())} != {"bf16"}:
        return "takes bf16 only"
    if siblings or attrs.norms or layer.epilogue:
        return "takes one layer, with no norm before it and no step after"
    if addend and addend.shape[:-1] != x.shape[:-1]:
        return "takes no bias"
    rows = (x, addend) if addend else (x,)
    if not weight.k_contiguous or any(o.contiguous_axis != len(o.shape) - 1 for o in rows):
        return "needs rows that are contiguous in memory, and a weight stored (out, in)"
    if problem.tokens == 0:
        return "needs at least one token"
    if weight.out_features < rule.least_out_features:
        return f"needs at least {rule.least_out_features} output channels"
    if weight.in_features % _LOAD:
        return f"needs a multiple of {_LOAD} input channels"
    return None


def _should_not(weight: Stacked, rule: WaveSplit) -> str | None:
    """Why it is not the default for a problem that it can run."""
    if weight.in_features > rule.max_in_features:
        return (
            f"can run it, but the BLAS library is faster past {rule.max_in_features} input channels"
        )
    return None


def _kernel(problem: Problem[Any], tile: WaveTile, rule: WaveSplit, target: GpuTarget) -> Kernel:
    limits = target.limits
    waves = warps_within(rule.waves, limits)
    caps = (problem.max_compute_units, *(limits.workgroup_counts or ())[:1])
    return WaveSplitK(
        (tile.max_tokens, waves * tile.rows_per_wave),
        rows_per_wave=tile.rows_per_wave,
        unroll=tile.unroll,
        block_k=limits.lanes * _LOAD * tile.unroll,
        fold=_LOAD,
        warps=waves,
        # One number is both the grid and the stride.
        workgroups=min([limits.compute_units, *filter(None, caps)]),
        stage_elements=min(rule.stage_bytes, limits.shared_bytes) // _BF16_BYTES,
        dependent_launch=limits.dependent_launch,
    )
