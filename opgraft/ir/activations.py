"""The activation functions that kernels implement, each defined once as `core` ops."""

from __future__ import annotations

import math
from typing import Literal, assert_never, get_args

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder

Activation = Literal["relu", "relu6", "silu", "hardswish", "gelu", "gelu_tanh", "relu2"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)


def activated(build: CoreBuilder, name: Activation, x: SSAValue) -> SSAValue:
    match name:
        case "relu":
            return build.binary(core.Max, x, 0)
        case "relu6":
            return build.binary(core.Min, activated(build, "relu", x), 6)
        case "relu2":
            return build.unary(core.Square, activated(build, "relu", x))
        case "silu":
            return build.mul(x, build.unary(core.Sigmoid, x))
        case "hardswish":
            gate = activated(build, "relu6", build.add(x, 3))
            return build.binary(core.Div, build.mul(x, gate), 6)
        case "gelu":
            step = build.unary(core.Erf, build.mul(x, math.sqrt(0.5)))
        case "gelu_tanh":
            cubic = build.add(x, build.mul(build.binary(core.Pow, x, 3), 0.044715))
            step = build.unary(core.Tanh, build.mul(cubic, math.sqrt(2 / math.pi)))
        case _:
            assert_never(name)
    return build.mul(build.mul(x, 0.5), build.add(step, 1))


def leaky(build: CoreBuilder, x: SSAValue, slope: float) -> SSAValue:
    return build.add(activated(build, "relu", x), build.mul(build.binary(core.Min, x, 0), slope))
