"""From a router's logits to the experts that each token chooses, and the weight of each.

The ids come best first. NaN beats any number, and of two equal scores the lower id wins.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.op import Attrs
from opgraft.ir.types import Dim, KernelDType, TensorType, type_of


class RoutingStep(Attrs, frozen=True):
    """It acts on one token's scores, or on the weights of the experts that it chose."""

    kind: Literal["softmax", "sigmoid", "normalise", "scale", "scale_each"]
    """`normalise` divides by `max(sum + number, least)`. `scale_each` has a factor for each id."""
    dtype: KernelDType
    """What its result is rounded to."""
    number: float = 0.0
    least: float | None = None


class GroupLimit(Attrs, frozen=True):
    """Only the experts of the best few groups of neighbours keep their scores."""

    groups: core.Groups
    kept: int
    best: int
    """A group scores the sum of so many of its best experts."""
    dtype: KernelDType
    """Of that sum."""


class RoutingAttrs(Attrs, frozen=True):
    top_k: int
    dtype: KernelDType
    """Of the weights."""
    scoring: tuple[RoutingStep, ...] = ()
    """From the logits to the scores."""
    bias: KernelDType | None = None
    """With a bias, what its sum with the scores is rounded to. That sum makes the choice."""
    limit: GroupLimit | None = None
    takes_choice: bool = False
    """Whether a weight starts as what made the choice, after bias and limit, and not as a score."""
    weighting: tuple[RoutingStep, ...] = ()

    @property
    def scales_each(self) -> bool:
        return any(step.kind == "scale_each" for step in self.weighting)


class Routing(FusedOp[RoutingAttrs]):
    name = "fused.routing"
    attrs_type = RoutingAttrs

    @staticmethod
    def operand_roles(attrs: RoutingAttrs) -> Roles:
        names = ["x", *["bias"] * bool(attrs.bias), *["scales"] * attrs.scales_each]
        return dict.fromkeys(names, "activation")

    @classmethod
    def result_shapes(
        cls, attrs: RoutingAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        shape: Sequence[SizeT] = (*shapes[0][:-1], attrs.top_k)  # type: ignore[arg-type]
        return {"ids": (shape, "int64"), "weights": (shape, attrs.dtype)}

    @property
    def terms(self) -> Dim:
        return type_of(self.operands[0]).shape[-1]

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        attrs, x = self.attrs, types["x"]
        fixed = x.rank > 0 and isinstance(x.shape[-1], int)
        self.require(fixed, "the number of experts must be fixed")
        experts = int(x.shape[-1])
        self.require(0 < attrs.top_k <= experts, f"cannot choose {attrs.top_k} of {experts}")
        self.require(
            all(s.kind != "scale_each" for s in attrs.scoring), "scales no score by its id"
        )
        for name in types.keys() - {"x"}:
            self.require(types[name].shape == (experts,), f"{name} has no value for each expert")
        if limit := attrs.limit:
            count = limit.groups.count
            fits = 0 < limit.kept <= count and not experts % count
            self.require(fits and 0 < limit.best <= experts // count, "its groups do not fit")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        attrs, named = self.attrs, self.named_operands
        scores = build.cast(named["x"], "fp32")
        for step in attrs.scoring:
            scores = _applied(build, step, scores, None)
        choice = scores
        if attrs.bias:
            choice = _rounded(
                build, build.add(scores, build.cast(named["bias"], "fp32")), attrs.bias
            )
        if attrs.limit:
            choice = _limited(build, attrs.limit, choice)
        ids = build.computed(core.TopK, choice, attrs=core.Count(attrs.top_k))
        weights = build.computed(core.Gather, choice if attrs.takes_choice else scores, ids)
        scales = None
        if attrs.scales_each:
            scales = build.computed(core.Take, build.cast(named["scales"], "fp32"), ids)
        for step in attrs.weighting:
            weights = _applied(build, step, weights, scales)
        return [ids, build.cast(weights, attrs.dtype)]

    def describe(self) -> str:
        attrs, limit = self.attrs, self.attrs.limit
        steps = [
            *(step.kind for step in attrs.scoring),
            *["bias"] * bool(attrs.bias),
            *([f"{limit.kept} of {limit.groups.count} groups"] if limit else []),
            f"top {attrs.top_k}",
            *(
                s.kind.replace("_", " ")
                for s in attrs.weighting
                if (s.kind, s.number) != ("scale", 1)
            ),
        ]
        return f"logits {type_of(self.operands[0]).text}: {', '.join(steps)}"


def _rounded(build: CoreBuilder, value: SSAValue, dtype: str) -> SSAValue:
    return build.cast(build.cast(value, dtype), "fp32")


def _applied(
    build: CoreBuilder, step: RoutingStep, value: SSAValue, scales: SSAValue | None
) -> SSAValue:
    if step.kind == "softmax":
        top = build.reduce(core.Amax, value, [-1])
        value = build.unary(core.Exp, build.binary(core.Sub, value, top))
    if step.kind in ("softmax", "normalise"):
        total = build.add(build.reduce(core.Sum, value, [-1]), step.number)
        total = total if step.least is None else build.binary(core.Max, total, step.least)
        value = build.binary(core.Div, value, total)
    elif step.kind == "sigmoid":
        value = build.unary(core.Sigmoid, value)
    else:
        value = build.mul(value, scales if scales and step.kind == "scale_each" else step.number)
    return _rounded(build, value, step.dtype)


def _limited(build: CoreBuilder, limit: GroupLimit, choice: SSAValue) -> SSAValue:
    (*tokens, experts), count = type_of(choice).shape, limit.groups.count
    grouped = build.reshape(choice, (*tokens, count, int(experts) // count))
    best = build.computed(core.TopK, grouped, attrs=core.Count(limit.best))
    totals = build.reduce(core.Sum, build.computed(core.Gather, grouped, best), [-1])
    totals = _rounded(build, build.reshape(totals, (*tokens, count)), limit.dtype)
    kept = build.computed(core.TopK, totals, attrs=core.Count(limit.kept))
    return build.computed(core.KeepGroups, choice, kept, attrs=limit.groups)
