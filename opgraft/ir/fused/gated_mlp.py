"""`out = activation(gate(x)) * up(x)`. The down projection that follows is a `linear`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import SizeT
from opgraft.ir.fused.linear import Layers, LinearAttrs
from opgraft.ir.types import KernelDType, TensorType


class GatedMlpAttrs(LinearAttrs, frozen=True, kw_only=True):
    """The layers are the gate, with its activation as an epilogue, and the up projection."""

    rows_per_channel = 2
    dtype: KernelDType
    """Of the product."""


class GatedMlp(Layers[GatedMlpAttrs]):
    name = "fused.gated_mlp"
    attrs_type = GatedMlpAttrs

    @classmethod
    def result_shapes(
        cls, attrs: GatedMlpAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        shape, _ = super().result_shapes(attrs, shapes)["out"]
        return {"out": (shape, attrs.dtype)}

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        self.require(len(self.attrs.layers) == 2, "has two layers: the gate and the up projection")
        super().check_shapes(types)
        gate, up = (weight.out_features for weight in self.attrs.weights(types))
        self.require(gate == up, f"weight has {gate} output channels, and layer1_weight {up}")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        gate, up = (build.cast(value, "fp32") for value in super().expand(build))
        return [build.cast(build.mul(gate, up), self.attrs.dtype)]
