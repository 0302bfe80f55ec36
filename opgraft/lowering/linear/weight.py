"""What planning needs to know about a linear layer's weight."""

from __future__ import annotations

from typing import NamedTuple

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.lowering.problem import (
    CannotRun,
    Problem,
)


class Weight(NamedTuple):
    in_features: int
    out_features: int
    element_bytes: int
    inputs_touch: bool
    """Whether input channels are neighbours in memory, as they are in `nn.Linear`."""
    fits_matrix_units: bool

    @property
    def row_bytes(self) -> int:
        return self.in_features * self.element_bytes


def weight_of(problem: Problem[LinearAttrs]) -> Weight:
    x, weight, in_axis = problem.operands["x"], problem.operands["weight"], problem.attrs.in_axis
    in_features, out_features = weight.shape[in_axis], weight.shape[1 - in_axis]
    if in_features is None or out_features is None:
        raise CannotRun("the weight's shape is not known in advance")
    if not in_features or not out_features:
        raise CannotRun("the weight is empty")
    inputs_touch = weight.contiguous_axis != 1 - in_axis or out_features == 1
    same_16_bits = x.dtype == weight.dtype != "fp32"
    return Weight(in_features, out_features, weight.element_bytes, inputs_touch, same_16_bits)
