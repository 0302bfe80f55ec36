"""Lowers a `view` of a dynamic tensor ourselves.

torch-mlir guesses which dynamic axes merge or split, and takes `[?, ?, c] -> [?, c]` to mean that
the second axis is 1. Its result is then wrong, with no error.
"""

from __future__ import annotations

from typing import Any


def is_dynamic_view(op: Any) -> bool:
    values = (op.operands[0], op.result) if op.name == "torch.aten.view" else ()
    return any("?" in str(value.type) for value in values)


def operands_of(view: Any) -> list[Any]:
    """The tensor, and then each size."""
    tensor, sizes = view.operands
    if getattr(sizes.owner, "name", "") != "torch.prim.ListConstruct":
        raise ValueError("torch-mlir cannot lower a reshape whose rank is not known in advance")
    return [tensor, *sizes.owner.operands]


def function_for(view: Any, name: str) -> str:
    """It takes `operands_of(view)`. One size may be -1."""
    source, result, rank = view.operands[0].type, view.result.type, len(operands_of(view)) - 1
    axes, shape = range(rank), f"tensor<{rank}xi64>"
    lines = [
        f"func.func private @{name}(%x: {source}",
        *(f", %asked{axis}: !torch.int" for axis in axes),
        f") -> {result} {{",
        f"%count = torch.aten.numel %x : {source} -> !torch.int",
        "%elements = torch_c.to_i64 %count",
        "%free = arith.constant -1 : i64",
        "%product0 = arith.constant 1 : i64",
    ]
    for axis in axes:
        lines += [
            f"%given{axis} = torch_c.to_i64 %asked{axis}",
            f"%is_free{axis} = arith.cmpi eq, %given{axis}, %free : i64",
            f"%factor{axis} = arith.select %is_free{axis}, %product0, %given{axis} : i64",
            f"%product{axis + 1} = arith.muli %product{axis}, %factor{axis} : i64",
        ]
    lines += [
        f"%divisor = arith.maxsi %product{rank}, %product0 : i64",
        "%rest = arith.divsi %elements, %divisor : i64",
        *(f"%size{axis} = arith.select %is_free{axis}, %rest, %given{axis} : i64" for axis in axes),
    ]
    before, after = _builtin(source), _builtin(result)
    lines += [
        f"%shape = tensor.from_elements {', '.join(f'%size{axis}' for axis in axes)} : {shape}",
        f"%before = torch_c.to_builtin_tensor %x : {source} -> {before}",
        f"%after = tensor.reshape %before(%shape) : ({before}, {shape}) -> {after}",
        f"%result = torch_c.from_builtin_tensor %after : {after} -> {result}",
        f"return %result : {result}\n}}",
    ]
    return "\n".join(lines)


def _builtin(type_: Any) -> str:
    """`!torch.vtensor<[?,7],si64>` becomes `tensor<?x7xi64>`."""
    sizes, _, element = str(type_).removeprefix("!torch.vtensor<[")[:-1].partition("],")
    element = element[1:] if element.startswith(("si", "ui")) else element
    return f"tensor<{'x'.join([*filter(None, sizes.split(',')), element])}>"
