"""torch's element types and sizes under the IR's names."""

from __future__ import annotations

import torch
from torch.fx import Node

from opgraft.hosts.fx.internals import expr_of
from opgraft.ir.types import ELEMENT_TYPES, Shape, TensorType, UnknownType

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, type_.torch) for name, type_ in ELEMENT_TYPES.items()
}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def dim_of(size: int | torch.SymInt) -> int | str:
    """A dynamic size is named by its expression. Reading that adds no guard."""
    if isinstance(size, int):
        return size
    expression = expr_of(size)
    return int(expression) if expression.is_number else str(expression)


def shape_of(node: Node) -> Shape:
    return tuple(map(dim_of, node.meta["val"].shape))


def ir_type(node: Node) -> TensorType | UnknownType:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return UnknownType()
    return TensorType.of(shape_of(node), dtype_name(value.dtype))
