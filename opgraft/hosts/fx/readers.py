"""For each ATen op that the IR knows, how to read a call of it as a `core` op."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opgraft.hosts.fx import attention, selects
from opgraft.hosts.fx.call import Call, NotCore, Reader, by_name, finite, integers
from opgraft.hosts.fx.kinds import CASTS, RESHAPES, Nodes, kind_of
from opgraft.hosts.fx.types import dim_of, ir_type, shape_of
from opgraft.ir import core
from opgraft.ir.op import Op
from opgraft.ir.types import TensorType, type_of

aten, prims = torch.ops.aten, torch.ops.prims


def _view(kind: type[core.Reshape | core.Broadcast]) -> Reader:
    def read(call: Call) -> Op[Any]:
        source = call.tensor(call.argument(0))
        if type_of(source).dtype != call.result.dtype or call.node.target is aten.view.dtype:
            raise NotCore
        return call.make(kind, source)

    return read


def _cast(call: Call) -> Op[Any]:
    source = call.argument(0)
    if source.meta["val"].device != call.node.meta["val"].device:
        raise NotCore
    return call.make(core.Cast, call.tensor(source))


def _permute(call: Call) -> Op[Any]:
    axes = tuple(axis % call.result.rank for axis in call.argument(1))
    return call.make(core.Transpose, call.tensor(call.argument(0)), attrs=core.Axes(axes))


def _range(call: Call, first: int) -> core.Range:
    axis, start, stop, step = (call.argument(index) for index in range(first, first + 4))
    bounds = integers(start or 0, 2**63 - 1 if stop is None else stop, step)
    return core.Range(axis % call.result.rank, *bounds)


def _slice(call: Call) -> Op[Any]:
    return call.make(core.Slice, call.tensor(call.argument(0)), attrs=_range(call, 1))


def _slice_scatter(call: Call) -> Op[Any]:
    """`base[a:b] = x` first copies x over that slice. Other copies read more, and stay opaque."""
    base, update = call.argument(0), call.argument(1)
    if update.target is aten.copy.default:
        overwritten, source = update.args[:2]
        is_slice = overwritten.target is aten.slice.Tensor and overwritten.args[0] is base
        if is_slice and isinstance(source, Node) and _are_alike(source, update):
            update = source
    return call.make(
        core.Scatter, call.promoted(base), call.promoted(update), attrs=_range(call, 2)
    )


def _are_alike(first: Node, second: Node) -> bool:
    return (
        shape_of(first) == shape_of(second)
        and first.meta["val"].device == second.meta["val"].device
    )


def _reverse(call: Call) -> Op[Any]:
    axes = tuple(axis % max(call.result.rank, 1) for axis in call.argument(1))
    return call.make(core.Reverse, call.tensor(call.argument(0)), attrs=core.Axes(axes))


def _concat(call: Call) -> Op[Any]:
    parts = [call.promoted(part) for part in call.argument(0)]
    # torch lets an empty vector join tensors of any rank.
    if any(type_of(part).rank != call.result.rank for part in parts):
        raise NotCore
    return call.make(core.Concat, *parts, attrs=core.Axis(call.argument(1) % call.result.rank))


def _roll(call: Call) -> Op[Any]:
    """torch spells it `x[..., (arange(size) + first) % size]`."""
    nodes, source = Nodes(()), call.tensor(call.argument(0))
    axis, (*others, index) = len(call.argument(1)) - 1, call.argument(1)
    shifted, size = nodes.arguments(index, aten.fmod, aten.remainder) or (None, None)
    steps, first, alpha = nodes.arguments(shifted, aten.add) or (None, None, None)
    if any(others) or alpha != 1 or not nodes.counts_up(steps):
        raise NotCore
    first, size = integers(first, size)
    if not 0 < first < size or (size,) != shape_of(index) or size != type_of(source).shape[axis]:
        raise NotCore
    parts = (call.build.slice(source, axis, part) for part in (range(first, size), range(first)))
    return call.make(core.Concat, *parts, attrs=core.Axis(axis))


def _empty_pad(call: Call) -> Op[Any]:
    if any(integers(*call.argument(1))):
        raise NotCore
    return call.make(core.Reshape, call.tensor(call.argument(0)))


def _complex_product(call: Call) -> Op[Any]:
    """view_as_real(p * q), in real numbers."""
    product, build = call.argument(0), call.build
    if product.target is not aten.mul.Tensor or call.result.dtype != "fp32":
        raise NotCore
    lhs, rhs = (_complex_parts(call, factor) for factor in product.args)
    a, b, c, d = (build.slice(x, -1, range(i, i + 1)) for x in (lhs, rhs) for i in (0, 1))
    real = build.binary(core.Sub, build.mul(a, c), build.mul(b, d))
    imaginary = build.add(build.mul(b, c), build.mul(a, d))
    return call.make(core.Concat, real, imaginary, attrs=core.Axis(call.result.rank - 1))


def _complex_parts(call: Call, node: Any) -> SSAValue:
    type_ = ir_type(node) if isinstance(node, Node) else None
    if (
        not isinstance(type_, TensorType)
        or type_.dtype != "complex64"
        or node.meta["val"].is_conj()
    ):
        raise NotCore
    if node.target is aten.view_as_complex.default:
        return call.tensor(node.args[0])
    # Each use has its own unsqueeze of a RoPE cache. As reshapes, they become one value again.
    source = node
    while kind_of(source) in RESHAPES:
        if source.target is aten.view.dtype:
            break
        source = source.args[0]
    value = call.value(source)
    parts = core.Parts.of([value], [TensorType.of((*type_of(value).shape, 2), "fp32")])
    return call.build.reshape(call.build.add_op(parts), (*type_.shape, 2))


def _pointwise_conv(call: Call) -> Op[Any]:
    x, weight, bias, strides, padding, _, transposed, _, groups = map(call.argument, range(9))
    operands = [call.promoted(tensor) for tensor in (x, weight, bias) if tensor is not None]
    kernel = type_of(operands[1]).shape[2:]
    if kernel != (1,) * (call.result.rank - 2) or 0 in type_of(operands[1]).shape:
        raise NotCore
    # A single number stands for every axis.
    strides, padding = (integers(*x) * (len(kernel) // len(x)) for x in (strides, padding))
    attrs = core.Strides(strides, padding if any(padding) else (), integers(groups)[0], transposed)
    return call.make(core.Conv, *operands, attrs=attrs)


def _select(call: Call) -> Op[Any]:
    return _selected(call, *map(call.argument, range(3)))


def _selected(call: Call, whole: Any, axis: int, index: Any) -> Op[Any]:
    source = call.tensor(whole)
    shape = list(type_of(source).shape)
    axis, index = integers(axis % len(shape), index)
    shape[axis] = 1
    row = core.Range(axis, index, index + 1 or 2**63 - 1)
    sliced = core.Slice.of([source], [TensorType.of(shape, call.result.dtype)], row)
    return call.make(core.Reshape, call.build.add_op(sliced))


def _item(call: Call) -> Op[Any]:
    split, index = call.argument(0), call.argument(1)
    kind = getattr(split.target, "overloadpacket", None)
    whole = Call(call.build, call.value, split, call.result)
    if kind in attention.KERNELS and index == 0:
        return attention.sdpa(whole)
    if kind is aten.var_mean:
        return _variance(whole, mean=index == 1)
    if kind is aten.unbind:
        return _selected(call, whole.argument(0), whole.argument(1), index)
    if kind not in (aten.split, aten.split_with_sizes):
        raise NotCore
    axis = whole.argument(2) % call.result.rank
    sizes = integers(*(dim_of(part.shape[axis]) for part in split.meta["val"]))
    start = sum(sizes[:index])
    attrs = core.Range(axis, start, start + sizes[index])
    return call.make(core.Slice, call.tensor(whole.argument(0)), attrs=attrs)


def _unary(kind: type[core.Elementwise]) -> Reader:
    return lambda call: call.make(kind, call.promoted(call.argument(0)))


def _binary(kind: type[core.Binary]) -> Reader:
    def read(call: Call) -> Op[Any]:
        # What is left of the schema is `alpha` or `rounding_mode`.
        extras = [*call.node.args[2:], *call.node.kwargs.values()]
        if len(call.node.args) < 2 or any(extra not in (1, None) for extra in extras):
            raise NotCore
        return call.make(kind, *map(call.promoted, call.node.args[:2]))

    return read


def _relu(call: Call) -> Op[Any]:
    return call.make(core.Max, call.promoted(call.argument(0)), call.promoted(0))


def _reciprocal(call: Call) -> Op[Any]:
    return call.make(core.Div, call.promoted(1), call.promoted(call.argument(0)))


def _reduction(kind: type[core.Reduction]) -> Reader:
    def read(call: Call) -> Op[Any]:
        source = call.promoted(call.argument(0))
        if not (rank := type_of(source).rank):
            raise NotCore
        has_axes = call.node.target in (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)
        axes = (call.argument(1) if has_axes else None) or range(rank)
        return call.make(core.Reshape, call.build.reduce(kind, source, integers(*axes)))

    return read


def _variance(call: Call, mean: bool = False) -> Op[Any]:
    """Of a LayerNorm, or else its `mean`."""
    named = by_name(call.node.target, call.node.args, call.node.kwargs)
    source = call.promoted(named["self"])
    last = type_of(source).rank - 1
    is_biased = named.get("correction") == 0 or named.get("unbiased") is False
    if last < 0 or not is_biased or list(named.get("dim") or ()) not in ([-1], [last]):
        raise NotCore
    kind, attrs = (core.Mean, core.Axes((last,))) if mean else (core.Variance, None)
    return call.make(core.Reshape, call.build.computed(kind, source, attrs=attrs))


def _matmul(call: Call) -> Op[Any]:
    return call.make(core.Matmul, *(call.promoted(call.argument(index)) for index in (0, 1)))


def _matmul_with_addend(call: Call) -> Op[Any]:
    addend, lhs, rhs = (call.promoted(call.argument(index)) for index in range(3))
    alpha, beta = (finite(call.node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
    # A term with a scale of zero is not read, so that a NaN in it does not spread.
    if alpha == 0:
        raise NotCore
    if beta == 0:
        return call.make(core.Matmul, lhs, rhs, attrs=core.Scales(alpha))
    return call.make(core.Matmul, lhs, rhs, addend, attrs=core.Scales(alpha, beta))


READERS: dict[object, Reader] = {
    **dict.fromkeys(RESHAPES, _view(core.Reshape)),
    # The IR has no strides, so a copy is the same value.
    **dict.fromkeys((aten.clone, aten.alias), _view(core.Reshape)),
    **dict.fromkeys(CASTS, _cast),
    aten.expand: _view(core.Broadcast),
    aten.permute: _permute,
    aten.slice: _slice,
    aten.select: _select,
    operator.getitem: _item,
    aten.slice_scatter: _slice_scatter,
    **dict.fromkeys((aten.flip, prims.rev), _reverse),
    aten.cat: _concat,
    aten.index_put: attention.put,
    aten.scatter: attention.scatter,
    aten.index: _roll,
    aten.where: lambda call: selects.where(call) or attention.fill(call),
    aten.constant_pad_nd: _empty_pad,
    aten.view_as_real: _complex_product,
    aten.convolution: _pointwise_conv,
    aten.neg: _unary(core.Neg),
    aten.exp: _unary(core.Exp),
    aten.tanh: _unary(core.Tanh),
    aten.erf: _unary(core.Erf),
    aten.sigmoid: _unary(core.Sigmoid),
    aten.abs: _unary(core.Abs),
    aten.log: _unary(core.Log),
    aten.sin: _unary(core.Sin),
    aten.cos: _unary(core.Cos),
    aten.var: _variance,
    aten.relu: _relu,
    **dict.fromkeys((aten.clamp_min, aten.maximum), _binary(core.Max)),
    **dict.fromkeys((aten.clamp_max, aten.minimum), _binary(core.Min)),
    aten.square: _unary(core.Square),
    aten.sqrt: _unary(core.Sqrt),
    aten.rsqrt: _unary(core.Rsqrt),
    aten.reciprocal: _reciprocal,
    aten.add: _binary(core.Add),
    aten.sub: _binary(core.Sub),
    aten.mul: lambda call: selects.masked_product(call) or _binary(core.Mul)(call),
    aten.div: _binary(core.Div),
    aten.pow: _binary(core.Pow),
    aten.sum: _reduction(core.Sum),
    aten.mean: _reduction(core.Mean),
    aten.amax: _reduction(core.Amax),
    **dict.fromkeys((aten.mm, aten.bmm), _matmul),
    **dict.fromkeys((aten.addmm, aten.baddbmm), _matmul_with_addend),
}
