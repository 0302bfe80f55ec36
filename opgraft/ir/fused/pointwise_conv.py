"""A convolution with a kernel of one pixel, summed in fp32 and rounded once, and then an epilogue.

It has no stride: a strided convolution reads a slice of its input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import epilogue
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.op import Attrs
from opgraft.ir.types import Dim, KernelDType, TensorType, may_be_equal, type_of


class PointwiseConvAttrs(Attrs, frozen=True):
    dtype: KernelDType
    """What the sum and its bias are rounded to. Each operand is read in its own type."""
    bias: bool = False
    epilogue: tuple[Step, ...] = ()


class PointwiseConv(FusedOp[PointwiseConvAttrs]):
    name = "fused.pointwise_conv"
    attrs_type = PointwiseConvAttrs
    strided, channel_axis = True, 1

    @staticmethod
    def operand_roles(attrs: PointwiseConvAttrs) -> Roles:
        steps = filter(None, epilogue.operand_names(attrs.epilogue))
        names = ("x", "weight", *(["bias"] if attrs.bias else []), *steps)
        return {name: "weight" if name == "weight" else "activation" for name in names}

    @classmethod
    def result_shapes(
        cls, attrs: PointwiseConvAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        (batch, _, *pixels), weight = shapes[:2]
        dtype = attrs.epilogue[-1].dtype if attrs.epilogue else attrs.dtype
        return {"out": ((batch, weight[0], *pixels), dtype)}

    @property
    def terms(self) -> Dim:
        return type_of(self.operands[0]).shape[1]

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        x, weight = types["x"], types["weight"]
        self.require(x.rank >= 3, f"x {x.text} needs a batch, channels and at least one more axis")
        fits = weight.shape[2:] == (1,) * (x.rank - 2) and may_be_equal(x.shape[1], weight.shape[1])
        self.require(fits, f"weight {weight.text} does not fit x {x.text}")
        if bias := types.get("bias"):
            self.require(
                bias.shape == weight.shape[:1], f"bias {bias.text} does not fit the result"
            )
        result = (x.shape[0], weight.shape[0], *x.shape[2:])
        names = epilogue.operand_names(self.attrs.epilogue)
        self.require_no(epilogue.mismatch(names, types, result, axis=1))

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        attrs, named = self.attrs, self.named_operands
        inputs = [build.cast(value, "fp32") for value in self.operands[: 2 + attrs.bias]]
        strides = core.Strides((1,) * (self.type.rank - 2))
        sums = build.add_op(core.Conv.of(inputs, [TensorType.of(self.type.shape, "fp32")], strides))
        operands = [named[n] if n else None for n in epilogue.operand_names(attrs.epilogue)]
        return [epilogue.expand(build, build.cast(sums, attrs.dtype), attrs.epilogue, operands, 1)]

    def describe(self) -> str:
        x, weight = (type_of(operand).text for operand in self.operands[:2])
        return f"conv({x}, {weight}){' + bias' if self.attrs.bias else ''}"

    def extras(self) -> str:
        return epilogue.describe(self.attrs.epilogue)
