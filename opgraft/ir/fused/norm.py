"""`out = h * rsqrt(mean(h * h) + epsilon) * weight` over the last axis, where `h = x + residual`.

A LayerNorm first subtracts the mean of `h`. Arithmetic is fp32. The attributes say where the
original graph rounds in between: families differ there, by a unit in the last place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import epilogue
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.fused.epilogue import ARITHMETIC, Step
from opgraft.ir.op import Attrs
from opgraft.ir.types import KernelDType, TensorType, type_of


class NormAttrs(Attrs, frozen=True):
    dtype: KernelDType
    """What the scaled value is rounded to. Each operand is read in its own type."""
    epsilon: float | None = None
    """None makes it an operand: with dynamic shapes, torch passes it as a tensor."""
    residual: KernelDType | None = None
    """The type of `x + residual`, which is the second result. None: no residual."""
    weight: bool = False
    one_plus_weight: KernelDType | None = None
    """The type in which 1 is added to the weight. None: the weight is used as it is."""
    round_root: KernelDType = "fp32"
    """What the inverse root is rounded to before it multiplies."""
    round_normed: KernelDType = "fp32"
    """What the normalised value is rounded to before the weight multiplies it."""
    centred: bool = False
    """Whether it is a LayerNorm."""
    epilogue: tuple[Step, ...] = ()
    """Only arithmetic: a bias, or the residual and the scale of a norm after its layer."""

    @property
    def result_dtype(self) -> KernelDType:
        return self.epilogue[-1].dtype if self.epilogue else self.dtype

    @property
    def steps(self) -> list[str]:
        return [*filter(None, epilogue.operand_names(self.epilogue))]

    @property
    def roles(self) -> Roles:
        present = {
            "x": True,
            "residual": self.residual is not None,
            "weight": self.weight,
            "epsilon": self.epsilon is None,
        }
        names = [*filter(present.get, present), *self.steps]
        return {name: "weight" if name == "weight" else "activation" for name in names}

    def named(self, prefix: str, x: str = "x") -> dict[str, str]:
        """Its own name for each operand, with that of an op into which it is merged."""
        return {name: x if name == "x" else prefix + name for name in self.roles}

    def mismatch(self, types: Mapping[str, TensorType], prefix: str = "") -> str | None:
        """A merged norm has a `prefix`."""
        x, residual, weight = types["x"], types.get("residual"), types.get("weight")
        if not x.rank:
            return "x has no axis to normalise"
        if residual and prefix:
            return "a merged norm cannot add a residual first"
        if residual and residual.shape != x.shape:
            return f"residual {residual.text} is not x {x.text}"
        if weight and not (weight.rank <= x.rank and weight.is_per_channel(x.shape[-1])):
            return f"{prefix}weight {weight.text} does not fit x {x.text}"
        if (epsilon := types.get("epsilon")) and not epsilon.is_scalar:
            return f"{prefix}epsilon {epsilon.text} is not a scalar"
        if any(step.kind not in ARITHMETIC for step in self.epilogue):
            return "a norm's steps can only add, subtract and multiply"
        steps = [name for name in self.steps if types[name].shape != (1,)]
        return (fault := epilogue.mismatch(steps, types, x.shape, -1)) and prefix + fault


class Norm(FusedOp[NormAttrs]):
    attrs_type = NormAttrs
    centred: ClassVar[bool]

    @staticmethod
    def operand_roles(attrs: NormAttrs) -> Roles:
        return attrs.roles

    @classmethod
    def result_shapes(
        cls, attrs: NormAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        dtypes = {"out": attrs.result_dtype, "sum": attrs.residual}
        return {name: (shapes[0], dtype) for name, dtype in dtypes.items() if dtype}

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        self.require(self.attrs.centred == self.centred, f"`centred` must be {self.centred}")
        self.require_no(self.attrs.mismatch(types))

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        return normalised(build, self.attrs, self.named_operands)

    def describe(self) -> str:
        attrs = self.attrs
        types = {name: type_of(value).text for name, value in self.named_operands.items()}
        text = f"norm({types['x']}{' + residual' if attrs.residual else ''})"
        if attrs.weight:
            weight = f"(1 + {types['weight']})" if attrs.one_plus_weight else types["weight"]
            rounding = "" if attrs.round_normed == "fp32" else f".to({attrs.round_normed})"
            text = f"{text}{rounding} * {weight}"
        return text + (f" + {types['step0']}" if self._has_bias else "")

    def extras(self) -> str:
        return epilogue.describe(self.attrs.epilogue[1:] if self._has_bias else self.attrs.epilogue)

    @property
    def _has_bias(self) -> bool:
        adds = bool(self.attrs.epilogue) and self.attrs.epilogue[0].kind == "add"
        return self.centred and adds and type_of(self.named_operands["step0"]).rank == 1


class RmsNorm(Norm):
    name, centred = "fused.rms_norm", False


class LayerNorm(Norm):
    """The op is not named as its sites are, since a user's pattern may have that name."""

    name, centred = "fused.centred_norm", True

    @classmethod
    def site_pattern(cls) -> str:
        return "layer_norm"


def kind_of(attrs: NormAttrs) -> type[Norm]:
    return LayerNorm if attrs.centred else RmsNorm


MergedNorms = Mapping[str, NormAttrs]
"""Those that an op applies to one of its operands, in order, by the prefix of their operands."""


def merged_roles(norms: MergedNorms, x: str = "x") -> Roles:
    roles: Roles = {x: "activation"}
    for prefix, norm in norms.items():
        roles = {**roles, **{ours: norm.roles[own] for own, ours in norm.named(prefix, x).items()}}
    return roles


def merged_mismatch(
    norms: MergedNorms, types: Mapping[str, TensorType], x: str = "x"
) -> str | None:
    faults = (
        norm.mismatch({own: types[ours] for own, ours in norm.named(prefix, x).items()}, prefix)
        for prefix, norm in norms.items()
    )
    return next(filter(None, faults), None)


def after_each(
    build: CoreBuilder, norms: MergedNorms, named: Mapping[str, SSAValue], x: str = "x"
) -> list[SSAValue]:
    """The operand, and what each norm makes of it in turn."""
    values = [named[x]]
    for prefix, norm in norms.items():
        operands = {own: named[ours] for own, ours in norm.named(prefix, x).items()}
        values += normalised(build, norm, operands | {"x": values[-1]})
    return values


def normalised(
    build: CoreBuilder, attrs: NormAttrs, named: Mapping[str, SSAValue]
) -> list[SSAValue]:
    def rounded(value: SSAValue, dtype: str) -> SSAValue:
        return build.cast(build.cast(value, dtype), "fp32")

    steps = [named[name] for name in attrs.steps]
    operands = {n: build.cast(value, "fp32") for n, value in named.items() if n not in attrs.steps}
    hidden, sums = operands["x"], []
    if attrs.residual:
        sums = [build.cast(build.add(hidden, operands["residual"]), attrs.residual)]
        hidden = build.cast(sums[0], "fp32")
    if attrs.centred:
        hidden = build.binary(core.Sub, hidden, build.reduce(core.Mean, hidden, [-1]))
    mean = build.reduce(core.Mean, build.unary(core.Square, hidden), [-1])
    epsilon = operands["epsilon"] if attrs.epsilon is None else attrs.epsilon
    root = rounded(build.unary(core.Rsqrt, build.add(mean, epsilon)), attrs.round_root)
    out = build.mul(hidden, root)
    if attrs.weight:
        weight = operands["weight"]
        if attrs.one_plus_weight:
            weight = rounded(build.add(weight, 1.0), attrs.one_plus_weight)
        out = build.mul(rounded(out, attrs.round_normed), weight)
    out = epilogue.expand(build, build.cast(out, attrs.dtype), attrs.epilogue, steps, axis=-1)
    return [out, *sums]
