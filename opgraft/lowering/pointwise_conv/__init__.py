"""Plans `fused.pointwise_conv` as a matrix product whose rows are pixels."""

from __future__ import annotations

from opgraft.common.rounding import power_of_two_at_most
from opgraft.declarations.pointwise_conv import CpuConv
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.schedule import Schedule, Storage
from opgraft.lowering.plan import Plan, cost_benefit, group_width, only
from opgraft.lowering.pointwise_conv import gpu
from opgraft.targets.schema import CpuTarget, GpuTarget

_UNKNOWN_PIXELS = 4096
"""What is planned for when the count depends on data."""
_CHANNEL_VECTORS = 2
_MOST_ROWS = 12


def plan(problem: Problem[PointwiseConvAttrs], target: CpuTarget | GpuTarget) -> Plan:
    x, weight = problem.operands["x"], problem.operands["weight"]
    outputs, inputs = weight.shape[:2]
    if outputs is None or inputs is None:
        raise CannotRun("the weight's shape is not known in advance")
    if not outputs or not inputs:
        raise CannotRun("the weight is empty")
    pixels, same_16_bits = problem.tokens or _UNKNOWN_PIXELS, x.dtype == weight.dtype != "fp32"
    if isinstance(target, CpuTarget):
        schedule = only(_on_cpu(inputs, outputs, target))
    else:
        element_bytes = 2 if same_16_bits else 4
        kernel = gpu.kernel(problem.static_tokens, pixels, inputs, outputs, element_bytes, target)
        if problem.static_tokens and gpu.square_fits_registers(problem, target):
            kernel = gpu.square_if_faster(kernel, pixels, inputs, outputs, target)
        schedule = only(kernel)

    if problem.node_by_node and isinstance(target, CpuTarget):
        storage = (Storage("weight", weight.constant.dtype),) if weight.constant else ()
        schedule = Schedule("cpu", schedule.variants, storage)
        profitable = target.preferences.onnx.pointwise_conv
        against = "onnxruntime is faster: it keeps convolutions in one layout"
        reason = "the target's descriptor says that it pays" if profitable else against
        return Plan(schedule, profitable, reason, can_be_timed=False)
    gains = target.preferences.pointwise_conv
    if problem.tokens is None:
        return Plan(schedule, False, "the pixel count is not known in advance")
    if x.contiguous_axis != 1:
        reason = f"{problem.framework} is faster unless the input is channels-last"
        return Plan(schedule, False, reason)
    if inputs > gains.max_in_channels:
        reason = f"{problem.framework} can be faster past {gains.max_in_channels} input channels"
        return Plan(schedule, False, reason)
    if not problem.attrs.epilogue:
        return Plan(schedule, False, "no step follows it, so there is no pass over memory to save")
    megabytes = pixels * outputs * x.element_bytes / 1e6
    saved_us = megabytes * gains.saved_us_per_mb[x.dtype if same_16_bits else "fp32"]
    return cost_benefit(
        schedule, saved_us, f"{megabytes:.3g} MB of results", problem.call_overhead_us
    )


def _on_cpu(inputs: int, outputs: int, target: CpuTarget) -> CpuConv:
    limits = target.limits
    # Beside the sums, the registers hold one row of weights and one activation.
    spare = limits.vector_registers - _CHANNEL_VECTORS - 1
    rows = min(group_width(spare, _CHANNEL_VECTORS), _MOST_ROWS)
    # A panel of weights is loaded once for all the pixels of a tile.
    blocks = power_of_two_at_most(min(2 * limits.l1_bytes / (4 * inputs * rows), 8))
    return CpuConv(
        (rows * max(blocks, 2), outputs),
        lanes=limits.lanes,
        register_tokens=rows,
        register_vectors=_CHANNEL_VECTORS,
        tiles_per_task=1,
    )
