"""The parameters that a norm adds to the layers that it is merged into."""

from __future__ import annotations

from opgraft.lowering.linear.weight import Weight
from opgraft.lowering.rms_norm import cpu_accumulators
from opgraft.lowering.rounding import power_of_two_at_least, power_of_two_at_most
from opgraft.targets.schema import CpuTarget, GpuTarget


def cpu_params(weight: Weight, target: CpuTarget) -> dict[str, int]:
    return {"accumulators": cpu_accumulators(target.limits)} if weight.normed else {}


def gpu_params(weight: Weight, target: GpuTarget, tokens: int, warps: int) -> dict[str, int]:
    """How much of each row a workgroup reads at once for its sum of squares."""
    values = warps * target.limits.lanes * target.preferences.values_per_thread / (2 * tokens)
    chunk = min(power_of_two_at_most(values), power_of_two_at_least(weight.in_features))
    return {"chunk": chunk} if weight.normed else {}
