"""Elementwise steps that a kernel applies to its sums before it stores them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.activations import Activation, activated, leaky
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Attrs
from opgraft.ir.types import KernelDType, Shape, TensorType, type_of

Arithmetic = Literal["add", "sub", "mul", "over_root"]
"""These take an operand: a vector with a value for each channel, or a tensor like the result."""

Constant = Literal["at_least", "at_most", "plus", "swish", "leaky_relu"]
"""These take a number. `swish` is `x * sigmoid(number * x)`."""

ARITHMETIC: dict[str, type[core.Binary]] = {"add": core.Add, "sub": core.Sub, "mul": core.Mul}
WITH_NUMBER: dict[Constant, type[core.Binary]] = {
    "at_least": core.Max,
    "at_most": core.Min,
    "plus": core.Add,
}


class Step(Attrs, frozen=True):
    kind: (
        Arithmetic | Activation | Constant | Literal["swish_by", "nan_to_zero", "minus_inf_to_nan"]
    )
    """`over_root` divides by `sqrt(operand + epsilon)`, as BatchNorm does.

    `swish_by` takes its number as a scalar operand.
    """
    dtype: KernelDType
    """What the step's result is rounded to."""
    epsilon: float = 0.0
    number: float = 0.0

    @property
    def has_operand(self) -> bool:
        return self.kind in (*ARITHMETIC, "over_root", "swish_by")


def operand_names(steps: Sequence[Step], prefix: str = "") -> list[str | None]:
    """For each step, the name of its operand."""
    return [f"{prefix}step{i}" if step.has_operand else None for i, step in enumerate(steps)]


def mismatch(
    names: Sequence[str | None], types: Mapping[str, TensorType], result: Shape, axis: int
) -> str | None:
    """Names an operand that does not fit a `result` whose channels lie along `axis`."""
    for name in filter(None, names):
        if types[name].shape not in (result, (result[axis],)):
            return f"{name} {types[name].text} does not fit the result"
    return None


def expand(
    build: CoreBuilder,
    value: SSAValue,
    steps: Sequence[Step],
    operands: Sequence[SSAValue | None],
    axis: int,
) -> SSAValue:
    trailing = (1,) * (len(type_of(value).shape[axis:]) - 1)
    for step, given in zip(steps, operands, strict=True):
        value = build.cast(value, "fp32")
        if given is None:
            value = applied(build, step, value)
        elif step.kind == "swish_by":
            value = _swish(build, value, build.cast(given, "fp32"))
        else:
            operand = build.cast(given, "fp32")
            if step.kind == "over_root":
                operand = build.unary(core.Rsqrt, build.add(operand, step.epsilon))
            if type_of(operand).rank == 1:
                operand = build.reshape(operand, (*type_of(operand).shape, *trailing))
            value = build.binary(ARITHMETIC.get(step.kind, core.Mul), value, operand)
        value = build.cast(value, step.dtype)
    return value


def applied(build: CoreBuilder, step: Step, value: SSAValue) -> SSAValue:
    """For a step with no operand, before its rounding."""
    if step.kind == "swish":
        return _swish(build, value, step.number)
    if step.kind == "leaky_relu":
        return leaky(build, value, step.number)
    if step.kind == "nan_to_zero":
        return build.unary(core.NanToZero, value)
    if step.kind == "minus_inf_to_nan":
        return build.add(value, build.mul(build.binary(core.Min, value, 0), 0))
    if step.kind in WITH_NUMBER:
        return build.binary(WITH_NUMBER[step.kind], value, step.number)
    return activated(build, step.kind, value)  # type: ignore[arg-type]


def _swish(build: CoreBuilder, value: SSAValue, slope: SSAValue | float) -> SSAValue:
    return build.mul(value, build.unary(core.Sigmoid, build.mul(value, slope)))


def describe(steps: Sequence[Step]) -> str:
    words = {"swish_by": "swish", "nan_to_zero": "NaN to zero", "minus_inf_to_nan": "-inf to NaN"}
    kinds = (words.get(step.kind, step.kind) for step in steps)
    return ", ".join(re.sub("_(root|least|most)", r" \1", kind) for kind in kinds)
