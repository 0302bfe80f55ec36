from __future__ import annotations

from collections.abc import Mapping

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.cpu.instance import Instance
from opgraft.kernels.matrix import Matrix


def instantiate(attrs: LinearAttrs, variant: Variant, matrices: Mapping[str, Matrix]) -> Instance:
    kernel_axes = "out_in" if variant.kernel == "dot_rows" else "in_out"
    weight = matrices["weight"]
    if attrs.weight_axes != kernel_axes:
        weight = weight.transposed
    operands = [matrices["x"], weight, matrices.get("addend"), matrices["out"]]
    return Instance("linear.h", variant, operands, scalars=[attrs.alpha, attrs.beta])
