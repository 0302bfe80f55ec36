"""Reads a graph's ops as the steps of a formula, through the casts and reshapes around them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.formula import TERM_OPS
from opgraft.ir.types import Shape, type_of, widens
from opgraft.passes.values import producer


class Product(NamedTuple):
    """That of a matmul, before its addend, in a shape from before torch flattened its tokens."""

    matmul: core.Matmul
    shape: Shape


Place = SSAValue | Product


def op_at(place: Place, result_dtype: str) -> Operation:
    """Before any widening, and any rounding to the result's type."""
    if isinstance(place, Product):
        return place.matmul
    while op := producer(place, core.Cast):
        source, dtype = type_of(op.input).dtype, op.type.dtype
        if not widens(source, dtype) and (source, dtype) != ("fp32", result_dtype):
            break
        place = op.input
    return cast(Operation, place.owner)


def operands_as(kind: str, op: Operation, place: Place) -> Sequence[Place] | None:
    """None unless the op at `place` is a step of this kind."""
    if product := place if isinstance(place, Product) else _product_of(op):
        if (addend := product.matmul.addend) and product is not place:
            return (product, addend) if kind == "add" else None
        return _factors(product) if kind == "matmul" else None
    match op:
        case core.Square() if kind == "mul":
            return op.input, op.input
        case core.Reshape() if kind == "transpose":
            shape = type_of(op.input).shape
            is_vector = len(shape) == 2 and 1 in shape and op.type.shape == shape[::-1]
            return op.operands if is_vector else None
        case core.Matmul():
            return None
        case core.Transpose() if op.attrs.axes != (1, 0):
            return None
        case core.Reduction() if op.attrs.axes != (op.type.rank - 1,):
            return None
    return op.operands if type(op) is TERM_OPS[kind] else None


def _product_of(op: Operation) -> Product | None:
    matmul = op.input.owner if isinstance(op, core.Reshape) else op
    if not isinstance(matmul, core.Matmul) or matmul.attrs != core.Scales():
        return None
    shape = type_of(op.results[0]).shape
    fits_any_tokens = not matmul.addend or type_of(matmul.addend).rank <= 1
    is_regrouped = fits_any_tokens and shape[-1:] == matmul.type.shape[-1:]
    return Product(matmul, shape) if op is matmul or is_regrouped else None


def _factors(product: Product) -> tuple[Place, Place] | None:
    matmul, shape = product
    if shape == matmul.type.shape:
        return matmul.lhs, matmul.rhs
    *batch, depth, width = type_of(matmul.rhs).shape
    lhs = _shaped(matmul.lhs, (*shape[:-1], depth))
    rhs = _shaped(matmul.rhs, (*shape[:-2], depth, width)) if batch else matmul.rhs
    return (lhs, rhs) if lhs and rhs else None


def _shaped(value: SSAValue, shape: Shape) -> Place | None:
    """The same elements, from before they were reshaped."""
    while type_of(value).shape != shape and (reshape := producer(value, core.Reshape)):
        value = reshape.input
    if type_of(value).shape == shape:
        return value
    inner = _product_of(cast(Operation, value.owner))
    is_plain = inner and not inner.matmul.addend and inner.shape[-1:] == shape[-1:]
    return Product(inner.matmul, shape) if inner and is_plain else None


def called(op: Operation) -> str:
    match op:
        case core.Constant():
            return f"the number {op.attrs.value:g}"
        case core.Input():
            return "an input"
        case core.Opaque():
            return op.attrs.op if " " in op.attrs.op else f"`{op.attrs.op.partition('.')[0]}`"
        case core.Cast():
            return f"a cast to {op.type.dtype}"
        case core.Reduction() if op.attrs.axes != (op.type.rank - 1,):
            return f"`{op.name.removeprefix('core.')}` over another axis"
        case core.Transpose() if op.attrs.axes != (1, 0):
            return "a transpose of other axes"
        case core.Matmul() if op.addend or op.attrs != core.Scales():
            return "`matmul` with a bias or a scale"
    return f"`{op.name.removeprefix('core.')}`"
