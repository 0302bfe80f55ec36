"""Writes `core` ops as ATen calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir import core
from opgraft.ir.op import Op
from opgraft.ir.types import Dim

aten = torch.ops.aten

_ELEMENTWISE: dict[type, Callable[..., Any]] = {
    core.Sqrt: aten.sqrt.default,
    core.Rsqrt: aten.rsqrt.default,
    core.Add: aten.add.Tensor,
    core.Sub: aten.sub.Tensor,
    core.Mul: aten.mul.Tensor,
    core.Div: aten.div.Tensor,
    core.Pow: aten.pow.Tensor_Tensor,
}


def emit(
    op: Op[Any], operands: Sequence[Any], call: Callable[..., Any], size: Callable[[Dim], Any]
) -> Any:
    """The host's value for `op`. `call(target, *args)` may add a node, or run the op at once."""
    match op:
        case core.Constant():
            return op.attrs.value
        case core.Size():
            return size(op.attrs.dim)
        case core.Cast():
            cast = torch.ops.prims.convert_element_type.default
            return call(cast, *operands, TORCH_DTYPES[op.type.dtype])
        case core.Reshape() | core.Broadcast():
            view = aten.reshape.default if isinstance(op, core.Reshape) else aten.expand.default
            return call(view, *operands, [size(dim) for dim in op.type.shape])
        case core.Transpose():
            return call(aten.permute.default, *operands, list(op.attrs.axes))
        case core.Slice():
            part = op.attrs
            return call(aten.slice.Tensor, *operands, part.axis, part.start, part.stop, part.step)
        case core.Square():
            return call(aten.mul.Tensor, *operands, *operands)
        case core.Sum() | core.Mean():
            reduce = aten.sum.dim_IntList if isinstance(op, core.Sum) else aten.mean.dim
            return call(reduce, *operands, list(op.attrs.axes), True)
        case core.Matmul():
            lhs, rhs, *addend = operands
            result = call(aten.mul.Tensor, call(aten.matmul.default, lhs, rhs), op.attrs.alpha)
            if addend:
                scaled = call(aten.mul.Tensor, *addend, op.attrs.beta)
                result = call(aten.add.Tensor, result, scaled)
            return result
    return call(_ELEMENTWISE[type(op)], *operands)
