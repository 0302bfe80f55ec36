"""A user's pattern as a tree of terms, which fits tensors of any shape and type."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.activations import ACTIVATIONS, activated
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.types import TensorType, type_of

TERM_OPS: dict[str, type[core.Computation[Any]]] = {
    kind.name.removeprefix("core."): kind
    for kind in (
        *(core.Add, core.Sub, core.Mul, core.Div, core.Pow, core.Max, core.Min),
        *(core.Neg, core.Abs, core.Sqrt, core.Rsqrt, core.Exp, core.Log, core.Erf),
        *(core.Sin, core.Cos, core.Tanh, core.Sigmoid),
        *(core.Sum, core.Mean, core.Amax, core.Variance, core.Matmul, core.Transpose),
    )
}


class Term(NamedTuple):
    kind: str
    """`tensor`, `number`, `constant`, an activation, or one of `TERM_OPS`.

    A reduction is over the last axis, and a transpose is that of a matrix.
    """
    operands: tuple[Term, ...] = ()
    leaf: Any = None
    """The name of a tensor or a number, or the value of a constant."""

    @property
    def is_scalar(self) -> bool:
        return self.kind in ("number", "constant")

    def walk(self) -> Iterator[Term]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


ONE = Term("constant", leaf=1.0)


def term(kind: str, *operands: Term) -> Term:
    """In the spelling that torch and then canonicalisation give the same op."""
    match kind, operands:
        case "mul", (x, y) if ONE in operands:
            return y if x == ONE else x
        case "pow", (x, Term("constant", _, 2)):
            return term("mul", x, x)
        case "pow", (x, Term("constant", _, 0.5 | -0.5 as exponent)):
            return term("sqrt" if exponent > 0 else "rsqrt", x)
        case "pow", (x, Term("constant", _, -1)):
            return term("div", ONE, x)
        case "div", (x, Term("sqrt", (root,))):
            return term("mul", x, term("rsqrt", root))
        case "div", (x, divisor) if x.is_scalar and x != ONE:
            return term("mul", term("div", ONE, divisor), x)
        case "mean", (Term("mul", (Term("sub", (x, _)), _)),) if operands == squared_deviation(x):
            return Term("variance", (x,))
    return Term(kind, operands)


def squared_deviation(x: Term) -> tuple[Term]:
    centred = Term("sub", (x, Term("mean", (x,))))
    return (Term("mul", (centred, centred)),)


class Formula(NamedTuple):
    root: Term
    tensors: tuple[str, ...]
    numbers: tuple[str, ...]

    def build(self, build: CoreBuilder, leaves: Mapping[str, SSAValue | float]) -> SSAValue:
        """As `core` ops in fp32."""
        values: dict[Term, SSAValue] = {}
        for step in reversed([*self.root.walk()]):
            if step not in values:
                values[step] = _built(build, step, [values[o] for o in step.operands], leaves)
        return values[self.root]


def _built(
    build: CoreBuilder, step: Term, operands: list[SSAValue], leaves: Mapping[str, Any]
) -> SSAValue:
    if step.kind == "tensor":
        return build.cast(leaves[step.leaf], "fp32")
    if step.is_scalar:
        return build.constant(leaves[step.leaf] if step.kind == "number" else step.leaf, "fp32")
    if step.kind in ACTIVATIONS:
        return activated(build, step.kind, *operands)
    kind, x = TERM_OPS[step.kind], operands[0]
    if issubclass(kind, core.Binary):
        return build.binary(kind, *operands)
    if issubclass(kind, core.Reduction):
        return build.reduce(kind, x, [-1])
    if kind is core.Variance:
        column = TensorType.of((*type_of(x).shape[:-1], 1), "fp32")
        return build.add_op(core.Variance.of([x], [column]))
    if kind is core.Matmul:
        return build.matmul(x, operands[1])
    if kind is core.Transpose:
        return build.transpose(x, (1, 0))
    return build.unary(cast(type[core.Elementwise], kind), x)
