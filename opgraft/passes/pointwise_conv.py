"""Matches a convolution with a kernel of one pixel, and the elementwise steps after it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs
from opgraft.ir.op import Op
from opgraft.ir.types import TensorType, type_of
from opgraft.passes.draft import Match
from opgraft.passes.epilogue import epilogue_of
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import kernel_dtype, rounded_result, unwidened

_TO_THE_END = 2**63 - 1


@dataclass(frozen=True)
class MatchPointwiseConv(MatchPass):
    name = "match-pointwise-conv"
    pattern = "pointwise_conv"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if not isinstance(anchor, core.Conv):
            return None
        if anchor.attrs.transposed:
            raise NearMiss("it is a transposed convolution")
        if anchor.attrs.groups != 1:
            raise NearMiss(f"it has {anchor.attrs.groups} groups, not one")
        if any(anchor.attrs.padding):
            raise NearMiss("it pads its input")
        require_kernel_dtype(anchor.result)

        x, *parameters = map(unwidened, anchor.operands)
        sums = rounded_result(anchor.result)
        steps, operands, result = epilogue_of(sums, 1, build)
        attrs = PointwiseConvAttrs(kernel_dtype(sums), len(parameters) == 2, steps)
        pixels = _subsampled(x, anchor, build)
        return Match(PointwiseConv, attrs, [pixels, *parameters, *operands], [result])


def _subsampled(x: SSAValue, conv: core.Conv, build: CoreBuilder) -> SSAValue:
    """The pixels that the strides land on."""
    for axis, stride in enumerate(conv.attrs.strides, start=2):
        if stride > 1:
            shape = (*type_of(x).shape[:axis], conv.type.shape[axis], *type_of(x).shape[axis + 1 :])
            result = TensorType.of(shape, type_of(x).dtype)
            x = build.add_op(core.Slice.of([x], [result], core.Range(axis, 0, _TO_THE_END, stride)))
    return x
