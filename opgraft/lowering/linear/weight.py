"""What planning needs to know about the weights of the layers that share a launch."""

from __future__ import annotations

from typing import Any, NamedTuple

from opgraft.ir.fused.linear import Layer
from opgraft.lowering.footprint.results import rows_per_channel
from opgraft.lowering.problem import CannotRun, Operand, Problem


class Weight(NamedTuple):
    """All of them, as if they were stacked."""

    in_features: int
    out_features: int
    element_bytes: int
    k_contiguous: bool
    """Whether input channels are neighbours in memory, as they are in `nn.Linear`."""
    fits_matrix_units: bool
    rows_per_channel: int = 1
    """2 for a gated MLP."""
    normed: bool = False

    @property
    def row_bytes(self) -> int:
        return self.in_features * self.element_bytes


def weight_of(problem: Problem[Any]) -> Weight:
    attrs = problem.attrs
    x_dtype = attrs.norm.dtype if attrs.norm else problem.operands["x"].dtype
    layers = zip(attrs.layers, attrs.names, strict=True)
    first, *others = (_one(layer, problem.operands[n.weight], x_dtype) for layer, n in layers)
    if any(other._replace(out_features=first.out_features) != first for other in others):
        raise CannotRun("its weights differ in their types or layouts")
    return first._replace(
        out_features=sum(weight.out_features for weight in (first, *others)),
        rows_per_channel=rows_per_channel(problem),
        normed=attrs.norm is not None,
    )


def unknown_gain(problem: Problem[Any]) -> str | None:
    """Why it cannot be said whether a kernel pays, if it cannot."""
    weights = [problem.operands[names.weight] for names in problem.attrs.names]
    if not all(weight.static for weight in weights):
        return "the weight's shape is dynamic"
    if any(weight.contiguous_axis is None for weight in weights):
        return "neither axis of the weight is contiguous in memory"
    return "the token count is not known in advance" if problem.tokens is None else None


def _one(layer: Layer, weight: Operand, x_dtype: str) -> Weight:
    in_features, out_features = weight.shape[layer.in_axis], weight.shape[1 - layer.in_axis]
    if in_features is None or out_features is None:
        raise CannotRun("the weight's shape is not known in advance")
    if not in_features or not out_features:
        raise CannotRun("the weight is empty")
    k_contiguous = weight.contiguous_axis != 1 - layer.in_axis or out_features == 1
    same_16_bits = x_dtype == weight.dtype != "fp32"
    return Weight(in_features, out_features, weight.element_bytes, k_contiguous, same_16_bits)
