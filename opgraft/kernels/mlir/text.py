"""How MLIR spells our numbers and schedules, and `core` ops on scalars."""

from __future__ import annotations

import struct
from typing import Any, cast

from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Op
from opgraft.ir.schedule import Schedule, Variant
from opgraft.ir.types import ELEMENT_TYPES, TensorType, type_of


def float64(value: float) -> str:
    """MLIR writes an infinity or a NaN by its bits."""
    finite = abs(value) < float("inf")
    return f"{value:.16e}" if finite else f"0x{struct.pack('>d', value).hex().upper()}"


def schedule_attribute(schedule: Schedule) -> str:
    variants = ", ".join(map(_variant, schedule.variants))
    return f'{{format = 1, kernels = "{schedule.kernels}", variants = [{variants}]}}'


def _variant(variant: Variant) -> str:
    fields = {
        "kernel": f'"{variant.kernel}"',
        "tile": list(variant.tile),
        **variant.params,
        "max_tokens": variant.max_tokens,
        "approximation": f'"{variant.approximation}"' if variant.approximation else None,
    }
    return f"{{{', '.join(f'{k} = {v}' for k, v in fields.items() if v is not None)}}}"


_NAMES: dict[type, str] = {
    core.Add: "arith.addf",
    core.Sub: "arith.subf",
    core.Mul: "arith.mulf",
    core.Div: "arith.divf",
    core.Max: "arith.maximumf",
    core.Min: "arith.minimumf",
    core.Neg: "arith.negf",
    core.Pow: "math.powf",
    core.Exp: "math.exp",
    core.Erf: "math.erf",
    core.Tanh: "math.tanh",
    core.Rsqrt: "math.rsqrt",
}


class Scalars:
    """Whatever `build` makes is added to `lines`. Arithmetic is fp32."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[SSAValue, str] = {}
        self.build = CoreBuilder(self._write)

    def given(self, name: str, dtype: str) -> SSAValue:
        value = core.Input.of((), [TensorType.of((), dtype)]).result
        self.names[value] = name
        return value

    def _write(self, operation: Operation) -> None:
        op, build = cast(Op[Any], operation), self.build
        operands = ", ".join(self.names[operand] for operand in op.operands)
        match op:
            case core.Sigmoid():
                exp = build.unary(core.Exp, build.unary(core.Neg, op.input))
                quotient = build.binary(core.Div, build.constant(1, "fp32"), build.add(exp, 1))
                self.names[op.result] = self.names[quotient]
                return
            case core.Square():
                text = f"arith.mulf {operands}, {operands} : f32"
            case core.NanToZero():
                zero, test = self.names[build.constant(0, "fp32")], f"%n{len(self.names)}"
                self.lines.append(f"{test} = arith.cmpf uno, {operands}, {operands} : f32")
                text = f"arith.select {test}, {zero}, {operands} : f32"
            case core.Constant():
                self.lines.append(
                    f"%n{len(self.names)} = arith.constant {float64(op.attrs.value)} : f64"
                )
                text = f"arith.truncf %n{len(self.names)} : f64 to f32"
            case core.Cast():
                source, result = (
                    ELEMENT_TYPES[type_of(v).dtype].mlir for v in (op.input, op.result)
                )
                kind = "extf" if result == "f32" else "truncf"
                text = f"arith.{kind} {operands} : {source} to {result}"
            case _:
                text = f"{_NAMES[type(op)]} {operands} : f32"
        self.names[op.result] = f"%v{len(self.names)}"
        self.lines.append(f"{self.names[op.result]} = {text}")
