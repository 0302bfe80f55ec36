"""`out = alpha * (x @ weight) + beta * addend`, summed in fp32 and rounded once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import FusedOp, SizeT
from opgraft.ir.op import Attrs
from opgraft.ir.types import KernelDType, TensorType, may_be_equal, type_of


class LinearAttrs(Attrs, frozen=True):
    dtype: KernelDType
    """Of the result. Each operand is read in its own."""
    weight_axes: Literal["out_in", "in_out"]
    addend: bool = False
    """A bias, or any other tensor that is the same for all tokens or differs for each."""
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def in_axis(self) -> int:
        return 1 if self.weight_axes == "out_in" else 0


class Linear(FusedOp[LinearAttrs]):
    name = "fused.linear"
    attrs_type = LinearAttrs

    @staticmethod
    def operand_names(attrs: LinearAttrs) -> tuple[str, ...]:
        return ("x", "weight", "addend") if attrs.addend else ("x", "weight")

    @staticmethod
    def result_shapes(
        attrs: LinearAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        x, weight = shapes[:2]
        return {"out": ((*x[:-1], weight[1 - attrs.in_axis]), attrs.dtype)}

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        x, weight = types["x"], types["weight"]
        fits = weight.rank == 2 and x.rank >= 1
        fits = fits and may_be_equal(x.shape[-1], weight.shape[self.attrs.in_axis])
        self.require(fits, f"weight {weight.text} does not fit x {x.text}")
        if addend := types.get("addend"):
            tokens, channels = addend.shape[:-1], addend.shape[-1:]
            fits = (
                addend.rank <= x.rank
                and (tokens == x.shape[:-1] or all(dim == 1 for dim in tokens))
                and channels in ((), (1,), (weight.shape[1 - self.attrs.in_axis],))
            )
            self.require(fits, f"addend {addend.text} does not fit the result")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        x, weight, *addend = (build.cast(operand, "fp32") for operand in self.operands)
        if self.attrs.weight_axes == "out_in":
            weight = build.transpose(weight, (1, 0))
        scales = core.Scales(self.attrs.alpha, self.attrs.beta)
        out = build.matmul(x, weight, addend[0] if addend else None, scales)
        return [build.cast(out, self.attrs.dtype)]

    def describe(self) -> str:
        x, weight, *addend = (type_of(operand).text for operand in self.operands)
        transposed = ".T" if self.attrs.weight_axes == "out_in" else ""
        return " + ".join([f"{x} @ {weight}{transposed}", *addend])
