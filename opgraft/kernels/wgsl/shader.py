"""Makes whole shaders from an op's own text, with a load or store function for each tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opgraft.declarations.families import WgslKernel
from opgraft.declarations.kernel import Extent
from opgraft.ir.fused.linear import Layer, LayerNames
from opgraft.kernels.wgsl.buffers import Tensor, Tensors, pieces

_BINDING_BYTES = 8
"""Of one element of a buffer, as the shaders declare it."""
_WITH_NUMBER = ("at_least", "leaky_relu")
_SIGNS = {"add": "+", "sub": "-", "mul": "*"}


class Shader(NamedTuple):
    source: str
    workgroup: Extent
    grid: Extent
    shared_bytes: int = 0
    loop_steps: int = 0
    """No thread takes more, over all its loops."""


class Dispatch(NamedTuple):
    shader: Shader
    tensors: Tensors


def dispatches(
    tensors: Tensors, kernel: WgslKernel, write: Callable[[Tensors], Shader]
) -> list[Dispatch]:
    """One, unless the tensors are too large for the target's buffers."""

    def whole(placed: Tensors) -> Shader:
        own = write(placed)
        accessors = (_accessor(name, tensor) for name, tensor in placed.items())
        return own._replace(source="\n".join([library("numbers"), *accessors, own.source]))

    return [Dispatch(whole(p), p) for p in pieces(tensors, kernel.buffer_bytes)]


@functools.cache
def library(name: str) -> str:
    return (Path(__file__).parent / f"{name}.wgsl").read_text(encoding="utf-8")


def constants(**values: int) -> str:
    return "".join(f"const {name} = {value}u;\n" for name, value in values.items())


def lines(statements: Iterable[str], indent: int = 1) -> str:
    return f"\n{'  ' * indent}".join(statements)


def number(value: float) -> str:
    if not abs(value) <= np.finfo(np.float32).max:
        raise ValueError(f"WGSL has no way to write the constant {value}")
    return f"({float(np.float32(value))!r}f)"


def start_of(tensor: Tensor) -> int:
    return tensor.offset // _BINDING_BYTES


def _accessor(name: str, tensor: Tensor) -> str:
    """An operand with one row gives it for any row."""
    rows, quads, start = tensor.rows, tensor.quads, start_of(tensor)
    index = f"quad * {rows} + row" if tensor.rows_innermost else f"row * {quads} + quad"
    if tensor.role == "result":
        head = f"fn store_{name}(row: u32, quad: u32, x: vec4f)"
        return f"{head} {{ write_{tensor.dtype}({start}u, {index}, x); }}"
    value = f"read_{tensor.dtype}({start}u, {index if rows > 1 else 'quad'})"
    return f"fn load_{name}(row: u32, quad: u32) -> vec4f {{ return {value}; }}"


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
            value = f"{step.kind}(x{f', {number(step.number)}' * (step.kind in _WITH_NUMBER)})"
        elif step.kind == "over_root":
            value = f"x * inverseSqrt({operand(name)} + {number(step.epsilon)})"
        else:
            value = f"x {_SIGNS[step.kind]} {operand(name)}"
        yield f"x = round_{step.dtype}({value});"
    yield "return x;"
