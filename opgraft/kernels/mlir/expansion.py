"""A fused op as a function in the Torch dialect: its schedule as attributes, and its expansion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Op
from opgraft.ir.types import ELEMENT_TYPES, type_of
from opgraft.kernels.mlir.text import float64, schedule_attribute

_TORCH_DTYPES = {"fp16": 5, "fp32": 6, "bf16": 15}
_UNARY: dict[type, str] = {
    core.Rsqrt: "rsqrt",
    core.Sigmoid: "sigmoid",
    core.Erf: "erf",
    core.Tanh: "tanh",
}
_BINARY: dict[type, tuple[str, str]] = {
    core.Add: ("add.Tensor", "add.Scalar"),
    core.Sub: ("sub.Tensor", "sub.Scalar"),
    core.Mul: ("mul.Tensor", "mul.Scalar"),
    core.Div: ("div.Tensor", "div.Scalar"),
    core.Pow: ("pow.Tensor_Tensor", "pow.Tensor_Scalar"),
    core.Max: ("maximum", "clamp_min"),
    core.Min: ("minimum", "clamp_max"),
}

_OTHERS = (
    *(core.Constant, core.Cast, core.Reshape, core.Transpose, core.Slice, core.Concat),
    *(core.Square, core.Mean, core.Conv, core.Matmul),
)

_Value = tuple[str, str]
"""Its name and its type."""


def has_function(op: FusedOp[Any]) -> bool:
    """Whether each step of its expansion can be written."""
    with op.expanded() as (steps, _):
        return all(type(step) in (*_UNARY, *_BINARY, *_OTHERS) for step in steps)


def function_for(op: FusedOp[Any], name: str) -> str:
    assert op.schedule is not None
    body = _Body()
    # Operands of its own: the graph's may repeat, and must not gain uses.
    own = type(op).from_types(op.attrs, [type_of(operand) for operand in op.operands])
    values = {v: (f"%{n}", _tensor_type(v)) for n, v in own.named_operands.items()}
    arguments = ", ".join(": ".join(value) for value in values.values())
    with own.expanded() as (steps, results):
        for step in steps:
            values[step.result] = body.write(step, [values[operand] for operand in step.operands])
    names, types = (", ".join(part) for part in zip(*map(values.__getitem__, results), strict=True))
    schedule = schedule_attribute(op.schedule)
    return "\n".join(
        [
            f"func.func private @{name}({arguments}) -> ({types}) attributes {{",
            f'no_inline, opgraft.pattern = "{op.pattern()}", opgraft.schedule = {schedule}}} {{',
            *body.lines,
            f"return {names} : {types}\n}}",
        ]
    )


class _Body:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def write(self, op: Op[Any], operands: Sequence[_Value]) -> _Value:
        def aten(name: str, *arguments: Any) -> _Value:
            return self._op(f"aten.{name}", arguments, _tensor_type(op.result))

        match op:
            case core.Constant():
                return self._value(op.attrs.value)
            case core.Cast():
                return aten("to.dtype", *operands, _TORCH_DTYPES[op.type.dtype], False, False, None)
            case core.Reshape():
                # An expansion reshapes only trailing axes, so a dynamic one keeps its place.
                sizes = [
                    dim
                    if isinstance(dim, int)
                    else self._op("aten.size.int", [*operands, axis], "!torch.int")
                    for axis, dim in enumerate(op.type.shape)
                ]
                return aten("view", *operands, sizes)
            case core.Transpose():
                return aten("permute", *operands, [*op.attrs.axes])
            case core.Slice():
                part = op.attrs
                return aten("slice.Tensor", *operands, part.axis, part.start, part.stop, part.step)
            case core.Concat():
                parts = self._op("prim.ListConstruct", operands, "!torch.list<vtensor>")
                return aten("cat", parts, op.attrs.axis)
            case core.Square():
                return aten("mul.Tensor", *operands, *operands)
            case core.Mean():
                return aten("mean.dim", *operands, [*op.attrs.axes], True, None)
            case core.Conv():
                ones, zeros = ([value] * len(op.attrs.strides) for value in (1, 0))
                return aten(
                    "convolution", *(*operands, None)[:3], ones, zeros, ones, False, zeros, 1
                )
            case core.Matmul():
                alpha, beta = op.attrs.alpha, op.attrs.beta
                product = aten("matmul", *operands[:2])
                product = aten("mul.Scalar", product, alpha) if alpha != 1 else product
                return aten("add.Tensor", product, operands[2], beta) if op.addend else product
            case core.Binary():
                name = _BINARY[type(op)][isinstance(op.rhs.owner, core.Constant)]
                return aten(name, *operands, *[1] * isinstance(op, core.Add | core.Sub))
        return aten(_UNARY[type(op)], *operands)

    def _op(self, name: str, arguments: Sequence[Any], result: str) -> _Value:
        names, types = (", ".join(part) for part in zip(*map(self._value, arguments), strict=True))
        return self._line(f'"torch.{name}"({names}) : ({types}) -> {result}', result)

    def _value(self, given: Any) -> _Value:
        match given:
            case tuple():
                return given
            case list():
                return self._op("prim.ListConstruct", given, "!torch.list<int>")
            case None:
                return self._line("torch.constant.none", "!torch.none")
            case float():
                text = f'"torch.constant.float"() {{value = {float64(given)} : f64}}'
                return self._line(f"{text} : () -> !torch.float", "!torch.float")
        kind = type(given).__name__
        return self._line(f"torch.constant.{kind} {str(given).lower()}", f"!torch.{kind}")

    def _line(self, text: str, type_: str) -> _Value:
        self.lines.append(f"%{len(self.lines)} = {text}")
        return f"%{len(self.lines) - 1}", type_


def _tensor_type(value: SSAValue) -> str:
    type_ = type_of(value)
    sizes = ",".join(str(dim) if isinstance(dim, int) else "?" for dim in type_.shape)
    return f"!torch.vtensor<[{sizes}],{ELEMENT_TYPES[type_.dtype].mlir}>"
