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

_COPIED_AT_ONCE = 1 << 24
"""Elements of the matrices that ids name."""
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
            return _put(op.attrs, call, *operands)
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
        case core.IndexedMatmul():
            return _indexed_matmul(op.attrs.outside, call, *operands)
        case core.Take():
            return _taken(op.attrs.outside, *operands)
        case core.TopK():
            # On a GPU, a sort goes by the sign of a NaN.
            scores = operands[0].masked_fill(operands[0].isnan(), math.nan)
            return scores.sort(descending=True, stable=True).indices[..., : op.attrs.count]
        case core.Gather():
            return call(aten.gather.default, operands[0], -1, operands[1])
        case core.KeepGroups():
            scores, kept = operands
            groups = torch.arange(scores.shape[-1], device=scores.device)
            stays = (kept[..., None] == groups // (len(groups) // op.attrs.count)).any(-2)
            return scores.where(stays, -math.inf if op.attrs.number is None else op.attrs.number)
        case core.NanToZero():
            return call(aten.nan_to_num.default, *operands, 0.0, math.inf, -math.inf)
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


def _put(
    place: core.Place, call: Callable[..., Any], base: Tensor, index: Tensor, update: Tensor
) -> Any:
    if place.consecutive:
        index = index[..., None] + torch.arange(update.shape[place.axis], device=index.device)
    if not place.wraps:
        index = torch.where(index < 0, base.shape[place.axis], index)
    if not place.by_row:
        return call(aten.index_put.default, base, [*[None] * place.axis, index], update)
    rows = torch.arange(len(base), device=index.device)[:, None]
    indices = [rows, *[None] * (place.axis - 1), index]
    return call(aten.index_put.default, base, indices, update.movedim(place.axis, 1))


def _attention(op: core.Attention, operands: Sequence[Any], call: Callable[..., Any]) -> Any:
    cast = torch.ops.prims.convert_element_type.default
    query, keys, values, *bias = (call(cast, operand, torch.float32) for operand in operands)
    sinks = bias.pop() if op.attrs.has_sinks else None
    group_size = query.shape[1] // keys.shape[1]
    keys, values = (call(aten.repeat_interleave.self_int, t, group_size, 1) for t in (keys, values))
    products = call(aten.matmul.default, query, call(aten.transpose.int, keys, 2, 3))
    scores = call(aten.mul.Tensor, products, op.attrs.scale)
    if cap := op.attrs.cap:
        scores = call(aten.mul.Tensor, call(aten.tanh.default, scores / cap), cap)
    scores = call(aten.add.Tensor, scores, *bias) if bias else scores
    softmax = internals.safe_softmax if op.attrs.empty_is_zero else aten.softmax.int
    if sinks is not None:
        scores = torch.cat([scores, sinks.reshape(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = call(softmax, scores, -1)[..., : keys.shape[2]]
    return call(cast, call(aten.matmul.default, weights, values), TORCH_DTYPES[op.type.dtype])


def _taken(outside: core.Outside, table: Tensor, ids: Tensor) -> Tensor:
    inside, rows = _inside(outside, ids, len(table))
    inside = inside.reshape(*ids.shape, *[1] * (table.ndim - 1))
    return table[rows].where(inside, math.nan if outside == "nan" else 0)


def _indexed_matmul(
    outside: core.Outside, call: Callable[..., Any], rows: Tensor, stack: Tensor, ids: Tensor
) -> Tensor:
    inside, chosen = _inside(outside, ids.flatten(), len(stack))
    count = max(_COPIED_AT_ONCE // max(stack[0].numel(), 1), 1)
    pieces = zip(rows.flatten(0, -2).split(count), chosen.split(count), strict=True)
    products = torch.cat([call(aten.bmm.default, x[:, None], stack[own]) for x, own in pieces])
    products = products[:, 0].where(inside[:, None], math.nan if outside == "nan" else 0)
    return products.reshape(*ids.shape, stack.shape[-1])


def _inside(outside: core.Outside, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Whether each id names a row of a table, and a row that can be read for it."""
    ids = ids.where(ids >= 0, ids + count) if outside == "nan" else ids
    rows = ids.clamp(0, count - 1)
    return (rows == ids) | (outside == "clamp"), rows


def run_expansion(
    op: FusedOp[Any], operands: Sequence[Tensor], call: Callable[..., Any] = operator.call
) -> list[Tensor]:
    values: dict[SSAValue, Any] = dict(zip(op.operands, operands, strict=True))
    with op.expanded() as (steps, results):
        for step in steps:
            values[step.result] = emit(step, [values[value] for value in step.operands], call, int)
    return [values[result] for result in results]
