"""`out = h * rsqrt(mean(h * h) + epsilon) * weight` over the last axis, where `h = x + residual`.

Arithmetic is fp32. The attributes say where the original graph rounds in between: families differ
there, and their results differ by a unit in the last place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.op import Attrs
from opgraft.ir.types import KernelDType, TensorType, type_of


class RmsNormAttrs(Attrs, frozen=True):
    dtype: KernelDType
    """Of the result. Each operand is read in its own."""
    epsilon: float | None = None
    """None makes it the last operand: with dynamic shapes, torch passes it as a tensor."""
    residual: KernelDType | None = None
    """The type of `x + residual`, which is the second result. None: no residual."""
    weight: bool = False
    one_plus_weight: KernelDType | None = None
    """The type in which 1 is added to the weight. None: the weight is used as it is."""
    round_root: KernelDType = "fp32"
    """What the inverse root is rounded to before it multiplies."""
    round_normed: KernelDType = "fp32"
    """What the normalised value is rounded to before the weight multiplies it."""


class RmsNorm(FusedOp[RmsNormAttrs]):
    name = "fused.rms_norm"
    attrs_type = RmsNormAttrs

    @staticmethod
    def operand_roles(attrs: RmsNormAttrs) -> Roles:
        present = {
            "x": True,
            "residual": attrs.residual is not None,
            "weight": attrs.weight,
            "epsilon": attrs.epsilon is None,
        }
        return {n: "weight" if n == "weight" else "activation" for n in present if present[n]}

    @classmethod
    def result_shapes(
        cls, attrs: RmsNormAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        dtypes = {"out": attrs.dtype, "sum": attrs.residual}
        return {name: (shapes[0], dtype) for name, dtype in dtypes.items() if dtype}

    @staticmethod
    def mismatch(types: Mapping[str, TensorType], prefix: str = "") -> str | None:
        x, residual, weight = types["x"], types.get("residual"), types.get("weight")
        if not x.rank:
            return "x has no axis to normalise"
        if residual and residual.shape != x.shape:
            return f"residual {residual.text} is not x {x.text}"
        if weight and not (weight.rank <= x.rank and weight.is_per_channel(x.shape[-1])):
            return f"{prefix}weight {weight.text} does not fit x {x.text}"
        if (epsilon := types.get("epsilon")) and not epsilon.is_scalar:
            return f"{prefix}epsilon {epsilon.text} is not a scalar"
        return None

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        self.require_no(self.mismatch(types))

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        return normalised(build, self.attrs, self.named_operands)

    def describe(self) -> str:
        attrs = self.attrs
        types = {name: type_of(value).text for name, value in self.named_operands.items()}
        text = f"norm({types['x']}{' + residual' if attrs.residual else ''})"
        if not attrs.weight:
            return text
        weight = f"(1 + {types['weight']})" if attrs.one_plus_weight else types["weight"]
        rounding = "" if attrs.round_normed == "fp32" else f".to({attrs.round_normed})"
        return f"{text}{rounding} * {weight}"


def norm_roles(attrs: RmsNormAttrs | None, names: Mapping[str, str]) -> Roles:
    """For an op that a norm may be merged into. `names` are that op's for the norm's operands."""
    roles: Roles = RmsNorm.operand_roles(attrs) if attrs else {"x": "activation"}
    return {names[name]: role for name, role in roles.items()}


def normalised(
    build: CoreBuilder, attrs: RmsNormAttrs, named: Mapping[str, SSAValue]
) -> list[SSAValue]:
    def rounded(value: SSAValue, dtype: str) -> SSAValue:
        return build.cast(build.cast(value, dtype), "fp32")

    operands = {name: build.cast(value, "fp32") for name, value in named.items()}
    hidden, sums = operands["x"], []
    if attrs.residual:
        sums = [build.cast(build.add(hidden, operands["residual"]), attrs.residual)]
        hidden = build.cast(sums[0], "fp32")
    mean = build.reduce(core.Mean, build.unary(core.Square, hidden), [-1])
    epsilon = operands["epsilon"] if attrs.epsilon is None else attrs.epsilon
    root = rounded(build.unary(core.Rsqrt, build.add(mean, epsilon)), attrs.round_root)
    out = build.mul(hidden, root)
    if attrs.weight:
        weight = operands["weight"]
        if attrs.one_plus_weight:
            weight = rounded(build.add(weight, 1.0), attrs.one_plus_weight)
        out = build.mul(rounded(out, attrs.round_normed), weight)
    return [build.cast(out, attrs.dtype), *sums]
