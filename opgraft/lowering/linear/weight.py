"""What planning needs to know about the weights of the layers that share a launch."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from opgraft.common.rounding import power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.problem import CannotRun, Operand, Problem
from opgraft.ir.fused.norm import merged_roles
from opgraft.ir.weights import Weight
from opgraft.lowering.rms_norm import cpu_accumulators
from opgraft.targets.schema import CpuTarget, GpuTarget


class Stacked(NamedTuple):
    """All of them as one matrix."""

    in_features: int
    out_features: int
    bits: float
    k_contiguous: bool
    """Whether input channels are neighbours in memory, as they are in `nn.Linear`."""
    fits_matrix_units: bool
    format: type
    rows_per_channel: int = 1
    norm_passes: int = 0
    """How often its norms sum over the activation: once for an RMSNorm, twice for a LayerNorm."""
    norm_input_bytes: int = 0
    """What its norms read for each channel of a token: the activation, and any residual."""

    @property
    def normed(self) -> bool:
        return self.norm_passes > 0

    @property
    def row_bytes(self) -> int:
        return self.bytes_of(self.in_features)

    def by_channel(self) -> Stacked:
        """A channel of a gated MLP is as much work as one long row."""
        rows = self.rows_per_channel
        return self._replace(
            in_features=self.in_features * rows, out_features=self.out_features // rows
        )

    def bytes_of(self, count: int) -> int:
        return math.ceil(count * self.bits / 8)

    def count_in(self, size_bytes: int) -> int:
        """A power of two, as blocks and vectors are."""
        return power_of_two_at_most(8 * size_bytes / self.bits)

    def norm_accumulators(self, target: CpuTarget) -> int | None:
        return cpu_accumulators(target.limits) if self.normed else None

    def norm_chunk(self, target: GpuTarget, tokens: int, warps: int) -> int | None:
        """How much of each row a workgroup reads at once for its sum of squares."""
        values = warps * target.limits.lanes * target.preferences.values_per_thread / (2 * tokens)
        chunk = min(power_of_two_at_most(values), power_of_two_at_least(self.in_features))
        return chunk if self.normed else None


def weight_of(problem: Problem[Any]) -> Stacked:
    attrs = problem.attrs
    x_dtype = attrs.activation_dtype(problem.operands["x"].dtype)
    first, *others = (_one(weight, x_dtype) for weight in attrs.weights(problem.operands))
    # The scales of a smaller matrix may be a larger share of it.
    sizes: dict[str, Any] = {"out_features": first.out_features}
    if any(
        o._replace(bits=first.bits, **sizes) != first or abs(o.bits - first.bits) >= 1
        for o in others
    ):
        raise CannotRun("its weights differ in their types or layouts")
    read = [problem.operands[name] for name in merged_roles(attrs.norms) if attrs.norms]
    return first._replace(
        out_features=sum(weight.out_features for weight in (first, *others)),
        rows_per_channel=attrs.rows_per_channel,
        norm_passes=sum(1 + norm.centred for norm in attrs.norms.values()),
        norm_input_bytes=sum(one.element_bytes for one in read if len(one.shape) > 1),
    )


def unknown_gain(problem: Problem[Any]) -> str | None:
    """Why it cannot be said whether a kernel is profitable, if it cannot."""
    weights = [problem.operands[names.weight] for names in problem.attrs.names]
    if not all(weight.static for weight in weights):
        return "the weight's shape is dynamic"
    if any(weight.contiguous_axis is None for weight in weights):
        return "neither axis of the weight is contiguous in memory"
    return "the token count is not known in advance" if problem.tokens is None else None


def _one(weight: Weight[Operand], x_dtype: str) -> Stacked:
    inputs, outputs = weight.in_features, weight.out_features
    if inputs is None or outputs is None:
        raise CannotRun("the weight's shape is not known in advance")
    if not inputs or not outputs:
        raise CannotRun("the weight is empty")
    axis = weight.format.contiguous_axis(weight.parts[0].contiguous_axis)
    k_contiguous = axis != 1 - weight.in_axis or outputs == 1
    same_16_bits = x_dtype == weight.dtype != "fp32"
    return Stacked(inputs, outputs, weight.bits, k_contiguous, same_16_bits, type(weight.format))
