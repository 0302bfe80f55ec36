"""Canonical spellings of views, and of the views that hosts wrap around a matmul."""

from __future__ import annotations

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import host_ids
from opgraft.ir.types import TensorType, dynamic_dims, type_of, without_unit_dims
from opgraft.passes.values import producer


def no_op(op: core.Cast | core.Reshape | core.Broadcast, build: CoreBuilder) -> SSAValue | None:
    return op.input if op.input.type == op.type else None


def whole_slice(op: core.Slice, build: CoreBuilder) -> SSAValue | None:
    return op.input if op.input.type == op.type and op.attrs.step == 1 else None


def whole_scatter(op: core.Scatter, build: CoreBuilder) -> SSAValue | None:
    """`x[:] = y` is y. It is how a write is traced along a dynamic axis."""
    update = op.operands[1]
    return update if update.type == op.type and op.attrs.step == 1 else None


def broadcast_of_nothing(op: core.Broadcast, build: CoreBuilder) -> SSAValue | None:
    """A broadcast that only adds axes of size 1 is a reshape."""
    same = without_unit_dims(type_of(op.input).shape) == without_unit_dims(op.type.shape)
    return build.reshape(op.input, op.type.shape) if same else None


def reshape_of_reshape(op: core.Reshape, build: CoreBuilder) -> SSAValue | None:
    inner = producer(op.input, core.Reshape)
    return build.reshape(inner.input, op.type.shape) if inner else None


def transpose_of_transpose(op: core.Transpose, build: CoreBuilder) -> SSAValue | None:
    inner = producer(op.input, core.Transpose)
    if not inner:
        return None
    return build.transpose(inner.input, [inner.attrs.axes[axis] for axis in op.attrs.axes])


def transpose_of_unit_axes(op: core.Transpose, build: CoreBuilder) -> SSAValue | None:
    """Moving only axes of size 1 keeps the elements in order: it is a reshape."""
    order = _order_of_long_axes(op)
    return build.reshape(op.input, op.type.shape) if order == sorted(order) else None


def transpose_of_unsqueezed(op: core.Transpose, build: CoreBuilder) -> SSAValue | None:
    """transpose(unsqueeze(x)) = unsqueeze(transpose(x)), which undoes how einsum is expanded."""
    inner = producer(op.input, core.Reshape)
    if not inner or type_of(inner.input).shape != without_unit_dims(inner.type.shape):
        return None
    return build.reshape(build.transpose(inner.input, _order_of_long_axes(op)), op.type.shape)


def matmul_by_repeated_matrix(op: core.Matmul, build: CoreBuilder) -> SSAValue | None:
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


def unflattened_matmul(op: core.Reshape, build: CoreBuilder) -> SSAValue | None:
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
