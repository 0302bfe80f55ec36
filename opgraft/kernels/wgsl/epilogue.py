"""Writes what an op does to a quad of sums before it stores them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opgraft.ir.fused.linear import Layer, LayerNames
from opgraft.kernels.wgsl.buffers import Tensors
from opgraft.kernels.wgsl.shader import library, lines, number

_SIGNS = {"add": "+", "sub": "-", "mul": "*"}


def finishers(layers: Iterable[tuple[Layer, LayerNames]], tensors: Tensors) -> str:
    """A function `finish_<result>(sums, row, quad)` for each layer."""
    functions, activates = [], False
    for layer, names in layers:
        head = f"fn finish_{names.out}(sums: vec4f, row: u32, quad: u32) -> vec4f"
        functions.append(f"\n{head} {{\n  {lines(_steps(layer, names, tensors))}\n}}\n")
        activates |= any(not step.has_operand for step in layer.epilogue)
    return (f"\n{library('activations')}" if activates else "") + "".join(functions)


def _steps(layer: Layer, names: LayerNames, tensors: Tensors) -> Iterator[str]:
    def operand(name: str) -> str:
        is_scalar = tensors[name].channels == 1
        return f"load_{name}(row, 0u).xxxx" if is_scalar else f"load_{name}(row, quad)"

    addend = f" + {number(layer.beta)} * {operand(names.addend)}" if names.addend else ""
    yield f"var x = round_{layer.dtype}({number(layer.alpha)} * sums{addend});"
    for step, name in zip(layer.epilogue, names.steps, strict=True):
        if name is None:
            value = f"{step.kind}(x)"
        elif step.kind == "over_root":
            value = f"x * inverseSqrt({operand(name)} + {number(step.epsilon)})"
        else:
            value = f"x {_SIGNS[step.kind]} {operand(name)}"
        yield f"x = round_{step.dtype}({value});"
    yield "return x;"
