"""For each plain ONNX op that the IR knows, how to read a node of it as `core` ops."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import ml_dtypes
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.call import Call, NotCore, Reader, require
from opgraft.hosts.onnx.nodes import ONNX_DTYPES
from opgraft.hosts.onnx.proofs import takes_all
from opgraft.hosts.onnx.propagation import indices_of_slice
from opgraft.hosts.onnx.scatters import slice_assignment
from opgraft.hosts.onnx.selects import chooses, select
from opgraft.ir import core
from opgraft.ir.types import Dim, TensorType, type_of

_LAST_AXIS_PRODUCT = re.compile(r"(.*)(\w),(?:(\w)\2|\2(\w))->\1(\w)")


def _reshape(call: Call) -> SSAValue:
    require(call.shapes.names_explain(call.input(0), call.node.outputs[0]))
    return call.make(core.Reshape, call.tensor(0))


def _cast(call: Call) -> SSAValue:
    return select(call) if chooses(call.node) else call.make(core.Cast, call.tensor(0))


def _where(call: Call) -> SSAValue:
    require(chooses(call.node))
    return select(call)


def _expand(call: Call) -> SSAValue:
    """Not along a dynamic axis, whose size a pattern would take from another operand."""
    before, after = (call.shapes.sizes_of(v) or [] for v in (call.input(0), call.node.outputs[0]))
    for old, new in itertools.zip_longest(before[::-1], after[::-1], fillvalue=1):
        require(old == new or (old == 1 and isinstance(new, int)))
    return call.make(core.Broadcast, call.tensor(0))


def _transpose(call: Call) -> SSAValue:
    axes = call.attribute("perm", range(call.result.rank)[::-1])
    return call.make(core.Transpose, call.tensor(0), attrs=core.Axes(tuple(axes)))


def _slice(call: Call) -> SSAValue:
    value, starts = call.tensor(0), call.integers(1, "starts")
    axes = call.integers(3, "axes", range(len(starts)))
    steps = call.integers(4, "steps", [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, call.integers(2, "ends"), steps, strict=True):
        size = type_of(value).shape[axis]
        if not isinstance(size, int):
            require(takes_all(start, stop, step))
        elif step > 0:
            value = call.build.slice(value, axis, range(size)[start:stop:step])
        else:
            require(step and indices_of_slice(size, start, stop, step) == range(size)[::-1])
            flipped = core.Axes((axis % call.result.rank,))
            value = call.build.add_op(core.Reverse.of([value], [value.type], flipped))
    return value


def _split(call: Call) -> list[SSAValue]:
    axis = call.attribute("axis", 0)
    sizes = [_static(call.float_type(part).shape[axis]) for part in call.node.outputs]
    require(sum(sizes) == type_of(call.tensor(0)).shape[axis])
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [call.build.slice(call.tensor(0), axis, range(*pair)) for pair in bounds]


def _gather(call: Call) -> SSAValue:
    """Only of one known index, which is a slice."""
    source, axis, indices = call.tensor(0), call.attribute("axis", 0), call.integers(1, "")
    size = _static(type_of(source).shape[axis])
    require(len(indices) == 1 and -size <= indices[0] < size)
    index = indices[0] % size
    return call.make(core.Reshape, call.build.slice(source, axis, range(index, index + 1)))


def _concat(call: Call) -> SSAValue:
    parts = map(call.tensor, range(len(call.node.inputs)))
    return call.make(
        core.Concat, *parts, attrs=core.Axis(call.attribute("axis") % call.result.rank)
    )


def _empty_pad(call: Call) -> SSAValue:
    require(not any(call.integers(1, "pads")))
    return _reshape(call)


def _unary(kind: type[core.Elementwise]) -> Reader:
    return lambda call: call.make(kind, call.tensor(0))


def _binary(kind: type[core.Binary]) -> Reader:
    def read(call: Call) -> SSAValue:
        require(len(call.node.inputs) == 2)
        return call.make(kind, call.operand(0), call.operand(1))

    return read


def _reciprocal(call: Call) -> SSAValue:
    return call.make(core.Div, call.build.constant(1, call.result.dtype), call.tensor(0))


def _clip(call: Call) -> SSAValue:
    """A bound that is left out is the type's own, so an infinity does not pass."""
    value, dtype = call.tensor(0), call.result.dtype
    largest = float(ml_dtypes.finfo(ONNX_DTYPES[dtype].numpy()).max)
    for index, kind, default in ((1, core.Max, -largest), (2, core.Min, largest)):
        bound = call.operand(index) if call.has(index) else call.build.constant(default, dtype)
        value = call.make(kind, value, bound)
    return value


def _reduction(kind: type[core.Reduction], *, squares: bool = False) -> Reader:
    def read(call: Call) -> SSAValue:
        source, axes = call.tensor(0), call.integers(1, "axes", ())
        require(type_of(source).rank and (axes or not call.attribute("noop_with_empty_axes")))
        source = call.build.unary(core.Square, source) if squares else source
        reduced = call.build.reduce(kind, source, axes or range(type_of(source).rank))
        return call.make(core.Reshape, reduced)

    return read


def product(
    call: Call,
    transposes: Sequence[object] = (False, False),
    addend: SSAValue | None = None,
    scales: core.Scales | None = None,
    order: Sequence[int] = (0, 1),
) -> SSAValue:
    """Of the first two inputs. `transposes` says whose last two axes are swapped first."""
    if [type_of(call.tensor(index)).rank for index in order] == [2, 1] and not any(transposes):
        lhs, vector = map(call.tensor, order)
        column = call.build.reshape(vector, (*type_of(vector).shape, 1))
        return call.make(core.Reshape, call.build.matmul(lhs, column, addend, scales))
    operands = []
    for index, transposed in enumerate(transposes):
        rank = type_of(value := call.tensor(order[index])).rank
        require(rank >= (2 if transposed or index else 1))
        swapped = [*range(rank - 2), rank - 1, rank - 2]
        operands.append(call.build.transpose(value, swapped) if transposed else value)
    lhs, rhs = operands
    lhs = with_size(call, lhs, -1, type_of(rhs).shape[-2])
    return call.make(core.Matmul, lhs, rhs, *filter(None, [addend]), attrs=scales)


def gemm(call: Call) -> SSAValue:
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    require(alpha)
    addend = call.tensor(2) if call.has(2) and beta else None
    transposes = call.attribute("transA"), call.attribute("transB")
    return product(call, transposes, addend, core.Scales(alpha, beta if addend else 1.0))


def _einsum(call: Call) -> SSAValue:
    """Only `...i,oi->...o` and `...i,io->...o`, with the operands in either order."""
    terms, _, result = call.attribute("equation").replace(" ", "").partition("->")
    first, _, second = terms.partition(",")
    for order, equation in ((0, 1), f"{terms}->{result}"), ((1, 0), f"{second},{first}->{result}"):
        if (found := _LAST_AXIS_PRODUCT.fullmatch(equation)) and found[5] == (found[3] or found[4]):
            letters = (found[1] + found[2] + found[5]).replace("...", "")
            require(len(set(letters)) == len(letters) and "," not in letters)
            lhs, rhs = (type_of(call.tensor(index)).shape for index in order)
            require(lhs[-1] == rhs[bool(found[3])])  # A matmul would not broadcast a size of 1.
            return product(call, (False, found[3]), order=order)
    raise NotCore


def pointwise_conv(call: Call) -> SSAValue:
    x, weight, *bias = (call.tensor(index) for index in range(3) if call.has(index))
    _, inputs, *kernel = shape = type_of(weight).shape
    require(kernel == [1] * (call.result.rank - 2) and 0 not in shape)
    # With a kernel of one pixel, no `auto_pad` adds any padding. Some strides make it skip pixels.
    strides = tuple(call.attribute("strides", [1] * len(kernel)))
    require(not call.attribute("auto_pad", "").startswith("SAME") or max(strides) <= 2)
    pads, groups = call.attribute("pads", ()), call.attribute("group", 1)
    padding = tuple(map(max, pads[: len(kernel)], pads[len(kernel) :])) if any(pads) else ()
    x = with_size(call, x, 1, inputs) if groups == 1 else x
    return call.make(core.Conv, x, weight, *bias, attrs=core.Strides(strides, padding, groups))


def with_size(call: Call, value: SSAValue, axis: int, size: Dim) -> SSAValue:
    """A product proves the size of the axis that it sums over."""
    shape = list(type_of(value).shape)
    if isinstance(shape[axis], int) or not isinstance(size, int):
        return value
    shape[axis] = size
    return call.build.add_op(core.Reshape.of([value], [TensorType.of(shape, type_of(value).dtype)]))


def _static(size: Dim) -> int:
    require(isinstance(size, int))
    return int(size)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), _reshape),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Expand": _expand,
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Concat": _concat,
    "Pad": _empty_pad,
    "Neg": _unary(core.Neg),
    "Sqrt": _unary(core.Sqrt),
    "Exp": _unary(core.Exp),
    "Tanh": _unary(core.Tanh),
    "Erf": _unary(core.Erf),
    "Sigmoid": _unary(core.Sigmoid),
    "Reciprocal": _reciprocal,
    "Clip": _clip,
    "Where": _where,
    "ScatterND": slice_assignment,
    **dict.fromkeys(("Add", "Sum"), _binary(core.Add)),
    "Sub": _binary(core.Sub),
    "Mul": _binary(core.Mul),
    "Div": _binary(core.Div),
    "Pow": _binary(core.Pow),
    "Max": _binary(core.Max),
    "Min": _binary(core.Min),
    "ReduceMean": _reduction(core.Mean),
    "ReduceSum": _reduction(core.Sum),
    "ReduceSumSquare": _reduction(core.Sum, squares=True),
    "MatMul": product,
    "Gemm": gemm,
    "Einsum": _einsum,
    "Conv": pointwise_conv,
}
