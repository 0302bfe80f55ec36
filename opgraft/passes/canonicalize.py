"""Rewrites the many spellings of one computation into the one that patterns look for.

Constants are compared exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import Rewriter

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.module import ops_of
from opgraft.ir.op import Op, add_host_ids, host_ids
from opgraft.ir.quantisation import Apply, Read, Term
from opgraft.ir.types import (
    KERNEL_DTYPES,
    Dim,
    TensorType,
    dynamic_dims,
    static_size,
    type_of,
    without_unit_dims,
)
from opgraft.passes.values import (
    constant_of,
    dequantized,
    either_order,
    is_narrowing,
    is_stored,
    look_through,
    producer,
    unshaped,
    unwidened,
)

Rule = Callable[[Any, CoreBuilder], SSAValue | None]
"""Returns a simpler value that equals the op's result. It builds nothing if it returns None."""
_ONE_PER_SITE = (core.Matmul, core.Conv, core.Rsqrt, core.Sqrt, core.Pow, core.Div)
"""Patterns start from these or from what they become. Merging two would hide a site."""
_POWERS: dict[float | None, type[core.Elementwise]] = {
    2.0: core.Square,
    0.5: core.Sqrt,
    -0.5: core.Rsqrt,
}


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _merge_duplicates(op)
        PatternRewriteWalker(GreedyRewritePatternApplier([_ApplyRules()])).rewrite_module(op)
        _merge_duplicates(op)


class _ApplyRules(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        for rule in _RULES.get(type(op), ()):
            if simpler := rule(op, CoreBuilder(rewriter.insert)):
                add_host_ids(simpler, host_ids(op.results[0]))
                rewriter.replace(op, [], [simpler])
                return


def _merge_duplicates(module: ModuleOp) -> None:
    """xDSL's own CSE would lose the host ids, or keep ops apart because of them."""
    seen: dict[object, Op[Any]] = {}
    for op in ops_of(module):
        if isinstance(op, core.Computation) and not isinstance(op, _ONE_PER_SITE):
            commutes = isinstance(op, core.Add | core.Mul)
            operands = frozenset(op.operands) if commutes else tuple(op.operands)
            first = seen.setdefault((op.name, op.attrs, op.type, operands), op)
            if first is not op:
                add_host_ids(first.result, host_ids(op.result))
                Rewriter.replace_op(op, [], [first.result])


def _no_op(op: core.Cast | core.Reshape | core.Broadcast, build: CoreBuilder) -> SSAValue | None:
    return op.input if op.input.type == op.type else None


def _whole_slice(op: core.Slice, build: CoreBuilder) -> SSAValue | None:
    return op.input if op.input.type == op.type and op.attrs.step == 1 else None


def _whole_scatter(op: core.Scatter, build: CoreBuilder) -> SSAValue | None:
    """`x[:] = y` is y. It is how a write is traced along a dynamic axis."""
    update = op.operands[1]
    return update if update.type == op.type and op.attrs.step == 1 else None


def _broadcast_of_unit_axes(op: core.Broadcast, build: CoreBuilder) -> SSAValue | None:
    """A broadcast that only adds axes of size 1 is a reshape."""
    same = without_unit_dims(type_of(op.input).shape) == without_unit_dims(op.type.shape)
    return build.reshape(op.input, op.type.shape) if same else None


def _reshape_of_reshape(op: core.Reshape, build: CoreBuilder) -> SSAValue | None:
    inner = producer(op.input, core.Reshape)
    return build.reshape(inner.input, op.type.shape) if inner else None


def _transpose_of_transpose(op: core.Transpose, build: CoreBuilder) -> SSAValue | None:
    inner = producer(op.input, core.Transpose)
    if not inner:
        return None
    return build.transpose(inner.input, [inner.attrs.axes[axis] for axis in op.attrs.axes])


def _transpose_of_unit_axes(op: core.Transpose, build: CoreBuilder) -> SSAValue | None:
    """Moving only axes of size 1 keeps the elements in order: it is a reshape."""
    order = _order_of_long_axes(op)
    return build.reshape(op.input, op.type.shape) if order == sorted(order) else None


def _transpose_of_unsqueezed(op: core.Transpose, build: CoreBuilder) -> SSAValue | None:
    """transpose(unsqueeze(x)) = unsqueeze(transpose(x)), which undoes how einsum is expanded."""
    inner = producer(op.input, core.Reshape)
    if not inner or type_of(inner.input).shape != without_unit_dims(inner.type.shape):
        return None
    return build.reshape(build.transpose(inner.input, _order_of_long_axes(op)), op.type.shape)


def _matmul_by_repeated_matrix(op: core.Matmul, build: CoreBuilder) -> SSAValue | None:
    """x @ repeat(w) = x @ w. A linear layer on a strided input is spelled as such a batch."""
    matrix = op.rhs
    while view := producer(matrix, (core.Broadcast, core.Reshape)):
        if type_of(view.operands[0]).shape[-2:] != type_of(matrix).shape[-2:]:
            break
        matrix = view.operands[0]
    batch_is_from_lhs = type_of(op.lhs).shape[:-1] == op.type.shape[:-1]
    if matrix is op.rhs or type_of(matrix).rank != 2 or not batch_is_from_lhs:
        return None
    return build.matmul(op.lhs, matrix, op.addend, op.attrs)


def _unflattened_matmul(op: core.Reshape, build: CoreBuilder) -> SSAValue | None:
    """reshape(x @ w) = reshape(x) @ w, which cancels the flattening of x before the matmul."""
    matmul = producer(op.input, core.Matmul)
    if not matmul or not op.input.has_one_use() or type_of(matmul.rhs).rank != 2:
        return None
    if op.type.shape[-1:] != matmul.type.shape[-1:]:
        return None
    if host_ids(op.input) and not host_ids(op.result):
        return None  # The new matmul would stand for no host value, so it could not be grafted.
    if matmul.addend and not _is_same_for_all_tokens(type_of(matmul.addend), op.type):
        return None
    lhs, shape = matmul.lhs, (*op.type.shape[:-1], type_of(matmul.lhs).shape[-1])
    while type_of(lhs).shape != shape and (flattening := producer(lhs, core.Reshape)):
        lhs = flattening.input
    if type_of(lhs).shape != shape and dynamic_dims(shape) > 1:
        return None  # A host can infer only one size of a new reshape.
    return build.matmul(build.reshape(lhs, shape), matmul.rhs, matmul.addend, matmul.attrs)


def _is_same_for_all_tokens(addend: TensorType, result: TensorType) -> bool:
    return addend.rank <= result.rank and not without_unit_dims(addend.shape[:-1])


def _order_of_long_axes(op: core.Transpose) -> list[int]:
    """The permutation that is left when axes of size 1 are squeezed away."""
    shape = type_of(op.input).shape
    moved = [axis for axis in op.attrs.axes if shape[axis] != 1]
    return [sorted(moved).index(axis) for axis in moved]


def _cast_of_widened(op: core.Cast, build: CoreBuilder) -> SSAValue | None:
    """cast(widen(x)) = cast(x)"""
    stored = unwidened(op.input)
    return None if stored is op.input else build.cast(stored, op.type.dtype)


def _scaled_product(op: core.Mul | core.Div, build: CoreBuilder) -> SSAValue | None:
    """(x @ codes) * scale = x @ (codes * scale). Unscaled, the sums could overflow in fp16."""
    for product, factor in either_order(op) if isinstance(op, core.Mul) else [(op.lhs, op.rhs)]:
        matmul = producer(sums := unwidened(product), core.Matmul)
        weight = dequantized(matmul) if matmul and not matmul.addend else None
        if not (matmul and weight and product.has_one_use() and sums.has_one_use()):
            continue
        is_widened = matmul.type.dtype != op.type.dtype
        if is_widened and producer(look_through(matmul.lhs, core.Reshape), core.ScaleRows):
            continue  # Scaled rows have no type of their own to cast.
        factors, outputs = type_of(factor), weight.attrs.matrix[0]
        fits = factors.is_scalar or factors.is_per_channel(outputs)
        if not (fits and is_stored(factor)) or type_of(product).shape != op.type.shape:
            continue
        stored, rounding = unshaped(factor), producer(unshaped(factor), core.Cast)
        if rounding and is_narrowing(rounding):
            stored = unshaped(rounding.input)
        if type_of(stored).dtype not in KERNEL_DTYPES or op.type.dtype not in KERNEL_DTYPES:
            continue
        part, rows = f"scale{len(weight.operands)}", ((outputs, int(not factors.is_scalar)),)
        term: Term = Read(part, (rows, ((weight.attrs.matrix[1], 0),)))
        if rounding and is_narrowing(rounding):
            term = Apply("bf16" if rounding.type.dtype == "bf16" else "fp16", (term,))
        scheme = weight.attrs.times(term, divides=isinstance(op, core.Div))
        named = dict(zip(weight.attrs.parts, weight.operands, strict=True)) | {part: stored}
        scaled = build.dequantize(scheme, [named[name] for name in scheme.parts], op.type.dtype)
        lhs = build.cast(matmul.lhs, op.type.dtype)
        return build.matmul(lhs, build.transpose(scaled, (1, 0)), None, matmul.attrs)
    return None


def _times_itself(op: core.Mul, build: CoreBuilder) -> SSAValue | None:
    """x * x = square(x)"""
    return build.unary(core.Square, op.lhs) if op.lhs is op.rhs else None


def _times_one(op: core.Mul, build: CoreBuilder) -> SSAValue | None:
    """x * 1 = x"""
    return next((x for x, factor in either_order(op) if constant_of(factor) == 1), None)


def _known_power(op: core.Pow, build: CoreBuilder) -> SSAValue | None:
    """x ** 2 = square(x), x ** 0.5 = sqrt(x), x ** -0.5 = rsqrt(x), x ** -1 = 1 / x"""
    exponent = constant_of(op.rhs)
    if exponent == -1:
        return build.binary(core.Div, build.constant(1, op.type.dtype), op.lhs)
    return build.unary(_POWERS[exponent], op.lhs) if exponent in _POWERS else None


def _div_by_sqrt(op: core.Div, build: CoreBuilder) -> SSAValue | None:
    """x / sqrt(y) = x * rsqrt(y)"""
    root = producer(unshaped(op.rhs), core.Sqrt)
    if not root:
        return None
    inverse = build.cast(build.unary(core.Rsqrt, root.input), op.type.dtype)
    inverse = build.reshape(inverse, type_of(op.rhs).shape)
    return build.add_op(core.Mul.of([op.lhs, inverse], [op.type]))


def _divided_sum(op: core.Div, build: CoreBuilder) -> SSAValue | None:
    """sum(x) / count = mean(x)"""
    total, size = _summed(op.lhs), producer(op.rhs, core.Size)
    divisor = size.attrs.dim if size else constant_of(op.rhs)
    if total and divisor is not None and divisor == _count(total):
        return _as_mean(total, op, build)
    return None


def _scaled_sum(op: core.Mul, build: CoreBuilder) -> SSAValue | None:
    """sum(x) * (1 / count) = mean(x)"""
    for value, factor in either_order(op):
        total = _summed(value)
        if not total or not isinstance(count := _count(total), int) or not count:
            continue
        # A file holds its constants in fp32 at best.
        if constant_of(factor) in (1 / count, float(np.float32(1 / count))):
            return _as_mean(total, op, build)
    return None


def _summed(value: SSAValue) -> core.Sum | None:
    return producer(unshaped(value), core.Sum)


def _count(total: core.Sum) -> Dim | None:
    dims = [type_of(total.input).shape[axis] for axis in total.attrs.axes]
    return dims[0] if len(dims) == 1 else static_size(dims)


def _as_mean(total: core.Sum, op: core.Binary, build: CoreBuilder) -> SSAValue:
    mean = build.reduce(core.Mean, total.input, total.attrs.axes)
    return build.reshape(build.cast(mean, op.type.dtype), op.type.shape)


_RULES: dict[type[Operation], tuple[Rule, ...]] = {
    core.Cast: (_no_op, _cast_of_widened),
    core.Broadcast: (_no_op, _broadcast_of_unit_axes),
    core.Slice: (_whole_slice,),
    core.Scatter: (_whole_scatter,),
    core.Reshape: (_no_op, _reshape_of_reshape, _unflattened_matmul),
    core.Transpose: (_transpose_of_transpose, _transpose_of_unit_axes, _transpose_of_unsqueezed),
    core.Matmul: (_matmul_by_repeated_matrix,),
    core.Mul: (_times_itself, _times_one, _scaled_sum, _scaled_product),
    core.Div: (_div_by_sqrt, _divided_sum, _scaled_product),
    core.Pow: (_known_power,),
}
