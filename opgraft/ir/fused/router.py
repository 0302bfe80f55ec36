"""A linear layer with a 16-bit activation and fp32 sums and results, as MoE routers have."""

from __future__ import annotations

from collections.abc import Mapping

from opgraft.ir.fused.base import Roles
from opgraft.ir.fused.linear import Layers, LinearAttrs
from opgraft.ir.types import TensorType

LOW_SCALE = 1 / 256
"""A weight that was split beforehand is about `high + LOW_SCALE * low`."""


class RouterAttrs(LinearAttrs, frozen=True):
    presplit: bool = False
    """Whether two bf16 terms of the weight, each (in, out), follow the other operands."""


class Router(Layers[RouterAttrs]):
    name = "fused.router"
    attrs_type = RouterAttrs
    also_counts_as = ("linear",)

    @staticmethod
    def operand_roles(attrs: RouterAttrs) -> Roles:
        terms: Roles = {"high": "weight", "low": "weight"} if attrs.presplit else {}
        return {**Layers.operand_roles(attrs), **terms}

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        layers = self.attrs.layers
        plain = len(layers) == 1 and not layers[0].epilogue and not self.attrs.norm
        self.require(plain and layers[0].dtype == "fp32", "is one fp32 layer, with no neighbour")
        self.require(types["x"].dtype != "fp32", "x must be bf16 or fp16, not fp32")
        super().check_shapes(types)
        shape = types["weight"].shape
        term = TensorType.of(shape[::-1] if layers[0].in_axis else shape, "bf16")
        for name in ("high", "low") if self.attrs.presplit else ():
            self.require(types[name] == term, f"{name} is {types[name].text}, not {term.text}")
