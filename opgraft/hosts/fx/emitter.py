"""Writes `core` ops as ATen calls."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.quantised.dense import dequantize
from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Op
from opgraft.ir.types import Dim

aten = torch.ops.aten

_WITHOUT_ATTRIBUTES: dict[type, Callable[..., Any]] = {
    core.Parts: aten.view_as_real.default,
    core.Neg: aten.neg.default,
    core.Exp: aten.exp.default,
    core.Tanh: aten.tanh.default,
    core.Erf: aten.erf.default,
    core.Sigmoid: aten.sigmoid.default,
    core.Abs: aten.abs.default,
    core.Log: aten.log.default,
    core.Sin: aten.sin.default,
    core.Cos: aten.cos.default,
    core.Max: aten.clamp_min,
    core.Min: aten.clamp_max,
    core.Sqrt: aten.sqrt.default,
    core.Rsqrt: aten.rsqrt.default,
    core.Add: aten.add.Tensor,
    core.Sub: aten.sub.Tensor,
    core.Mul: aten.mul.Tensor,
    core.Div: aten.div.Tensor,
    core.Pow: aten.pow,
}
_REDUCTIONS = {
    core.Sum: aten.sum.dim_IntList,
    core.Mean: aten.mean.dim,
    core.Amax: aten.amax.default,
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
        case core.Scatter():
            part = op.attrs
            scatter = aten.slice_scatter.default
            return call(scatter, *operands, part.axis, part.start, part.stop, part.step)
        case core.Put():
            base, index, update = operands
            if op.attrs.consecutive:
                steps = call(aten.new_ones.default, index, [update.shape[op.attrs.axis]])
                offsets = call(aten.sub.Tensor, call(aten.cumsum.default, steps, 0), 1)
                index = call(aten.add.Tensor, offsets, index)
            return call(aten.index_put.default, base, [*[None] * op.attrs.axis, index], update)
        case core.Fill():
            kept, mask = operands
            filling = -math.inf if op.attrs.number is None else op.attrs.number
            return call(aten.where, mask, *((filling, kept) if op.attrs.where else (kept, filling)))
        case core.Attention():
            return _attention(op, operands, call)
        case core.Reverse():
            return call(aten.flip.default, *operands, list(op.attrs.axes))
        case core.Concat():
            return call(aten.cat.default, list(operands), op.attrs.axis)
        case core.Conv():
            x, weight, bias, *_ = (*operands, None)
            conv, zeros = op.attrs, [0] * len(op.attrs.strides)
            window = list(conv.strides), list(conv.padding) or zeros, [1] * len(zeros)
            convolve = aten.convolution.default
            return call(convolve, x, weight, bias, *window, conv.transposed, zeros, conv.groups)
        case core.Dequantize():
            return dequantize(op.attrs, operands, call)
        case core.Square():
            return call(aten.mul.Tensor, *operands, *operands)
        case core.Variance():
            return call(aten.var.dim, *operands, [-1], False, True)
        case core.Reduction():
            return call(_REDUCTIONS[type(op)], *operands, list(op.attrs.axes), True)
        case core.Matmul():
            lhs, rhs, *addend = operands
            result = call(aten.mul.Tensor, call(aten.matmul.default, lhs, rhs), op.attrs.alpha)
            if addend:
                scaled = call(aten.mul.Tensor, *addend, op.attrs.beta)
                result = call(aten.add.Tensor, result, scaled)
            return result
    return call(_WITHOUT_ATTRIBUTES[type(op)], *operands)


def _attention(op: core.Attention, operands: Sequence[Any], call: Callable[..., Any]) -> Any:
    cast = torch.ops.prims.convert_element_type.default
    query, keys, values, *bias = (call(cast, operand, torch.float32) for operand in operands)
    group_size = query.shape[1] // keys.shape[1]
    keys, values = (call(aten.repeat_interleave.self_int, t, group_size, 1) for t in (keys, values))
    products = call(aten.matmul.default, query, call(aten.transpose.int, keys, 2, 3))
    scores = call(aten.mul.Tensor, products, op.attrs.scale)
    scores = call(aten.add.Tensor, scores, *bias) if bias else scores
    softmax = internals.safe_softmax if op.attrs.empty_is_zero else aten.softmax.int
    attended = call(aten.matmul.default, call(softmax, scores, -1), values)
    return call(cast, attended, TORCH_DTYPES[op.type.dtype])


def run_expansion(
    op: FusedOp[Any], operands: Sequence[Tensor], call: Callable[..., Any] = operator.call
) -> list[Tensor]:
    values: dict[SSAValue, Any] = dict(zip(op.operands, operands, strict=True))
    with op.expanded() as (steps, results):
        for step in steps:
            values[step.result] = emit(step, [values[value] for value in step.operands], call, int)
    return [values[result] for result in results]
