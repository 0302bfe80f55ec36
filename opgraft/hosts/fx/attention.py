"""Reads the ATen ops of an attention over a cache: the cache write, the mask and SDPA."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.call import Call, NotCore, by_name, finite
from opgraft.hosts.fx.kinds import Nodes, holds
from opgraft.hosts.fx.types import ir_type, shape_of
from opgraft.ir import core
from opgraft.ir.op import Op
from opgraft.ir.types import INDEX_DTYPES, Dim, Shape, TensorType, may_be_equal, type_of

aten = torch.ops.aten

GPU_KERNELS = (internals.sdpa_flash, internals.sdpa_efficient, internals.sdpa_cudnn)
KERNELS = (internals.sdpa_cpu, *GPU_KERNELS)
"""What `scaled_dot_product_attention` becomes."""
_NODES = Nodes(())


def is_pure(node: Node) -> bool:
    """torch counts the `KERNELS` as random even without dropout."""
    is_attention = getattr(node.target, "overloadpacket", None) in KERNELS
    return not (_named(node)["dropout_p"] if is_attention else node.is_impure())


def _named(node: Node) -> dict[str, Any]:
    return by_name(node.target, node.args, node.kwargs)


def sdpa(call: Call) -> Op[Any]:
    """The first result of one of the `KERNELS`."""
    named = _named(call.node)
    operands = [call.tensor(named[name]) for name in ("query", "key", "value")]
    if named["dropout_p"] or named["is_causal"] or any(type_of(t).rank != 4 for t in operands):
        raise NotCore
    if bias := named.get("attn_mask") or named.get("attn_bias"):
        operands.append(call.tensor(_unpadded(bias)))
    scale = named["scale"]
    if scale is None:
        scale = 1 / math.sqrt(finite(type_of(operands[0]).shape[-1]) or 1)
    return call.make(core.Attention, *operands, attrs=core.Softmax(finite(scale), True))


def _unpadded(bias: Node) -> Any:
    """torch aligns the rows of a mask by padding them and slicing them back."""
    inner: Any = bias.args[0] if bias.target is aten.expand.default else bias
    if inner.target is not aten.slice.Tensor:
        return bias
    padded, axis, start, _, step = _named(inner).values()
    if padded.target is not aten.constant_pad_nd.default:
        return bias
    source, sides = padded.args[:2]
    is_undone = axis in (-1, len(shape_of(source)) - 1) and (start, step) == (0, 1)
    at_the_end = len(sides) == 2 and sides[0] == 0
    return source if is_undone and at_the_end and shape_of(inner) == shape_of(source) else bias


def put(call: Call) -> Op[Any]:
    """`base[:, :, index] = update`, with one vector of indices, or one for each row."""
    base, indices, update, accumulate = map(call.argument, range(4))
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 2 and not accumulate:
        return _put_by_row(call, *given)
    if accumulate or len(given) != 1 or not _holds_indices(given[0][1], rank=1):
        raise NotCore
    ((axis, index),) = given
    shape = (*call.result.shape[:axis], *shape_of(index), *call.result.shape[axis + 1 :])
    rows = call.promoted(update)
    padded = (1,) * (len(shape) - type_of(rows).rank) + type_of(rows).shape
    pairs = zip(padded, shape, strict=False)
    if len(padded) > len(shape) or not all(_is_not_broadcast(*pair) for pair in pairs):
        raise NotCore
    first = _arange_offset(index)
    operands = call.tensor(base), call.value(first or index), call.build.reshape(rows, padded)
    return call.make(core.Put, *operands, attrs=core.Place(axis, first is not None))


def _put_by_row(call: Call, first: tuple[int, Node], second: tuple[int, Node]) -> Op[Any]:
    """`base[arange(batch)[:, None], :, index] = update`, whose update has its tokens second."""
    (row_axis, rows), (axis, index), shape = first, second, call.result.shape
    counts_up = _NODES.counts_up(rows) or (shape[0], _NODES.filled_with(rows)) == (1, 0)
    if row_axis or len(shape) != 4 or not holds(index, INDEX_DTYPES) or not counts_up:
        raise NotCore
    batch, *tokens = shape_of(index) or (0,)
    if len(tokens) > 1 or not _fit((batch, *shape_of(rows)), (shape[0], batch, *[1] * len(tokens))):
        raise NotCore
    others, update = (*shape[1:axis], *shape[axis + 1 :]), call.promoted(call.argument(2))
    padded = (1,) * (3 + len(tokens) - type_of(update).rank) + type_of(update).shape
    if not _fit(padded, (batch, *tokens, *others)):
        raise NotCore
    update = call.build.reshape(update, padded if tokens else (padded[0], 1, *padded[1:]))
    update = call.build.transpose(update, [0, *range(2, axis + 1), 1, *range(axis + 1, 4)])
    return _put(call, axis, index, (batch, *(tokens or [1])), update, wraps=True)


def scatter(call: Call) -> Op[Any]:
    """`base.scatter(axis, index, update)`, if the index is the same for all heads and channels."""
    if call.node.target is not aten.scatter.src or call.result.rank != 4:
        raise NotCore
    _, axis, index, update = map(call.argument, range(4))
    axis, shape = axis % 4, [*call.result.shape]
    shape[axis] = shape_of(index)[axis]
    spread = _NODES.arguments(index, aten.expand)
    if not (axis and spread and _fit(shape_of(index), shape) and _fit(shape_of(update), shape)):
        raise NotCore
    batch, *sizes = (1, 1, 1, *shape_of(spread[0]))[-4:]
    if not _fit(sizes, [shape[at] if at == axis else 1 for at in (1, 2, 3)]):
        raise NotCore
    places = (batch, shape[axis]) if batch != 1 else (shape[axis],)
    return _put(call, axis, spread[0], places, call.promoted(update), wraps=False)


def _put(
    call: Call, axis: int, index: Node, places: Shape, update: SSAValue, wraps: bool
) -> Op[Any]:
    """Each cache may have views of its own of the positions."""
    positions = call.build.reshape(call.value(_NODES.unshaped(index)), places)
    place = core.Place(axis, by_row=len(places) == 2, wraps=wraps)
    return call.make(core.Put, call.tensor(call.argument(0)), positions, update, attrs=place)


def _fit(sizes: Sequence[Dim], places: Sequence[Dim]) -> bool:
    return len(sizes) == len(places) and all(map(_is_not_broadcast, sizes, places))


def _is_not_broadcast(size: Dim, place: Dim) -> bool:
    """torch may leave two names for one dynamic size."""
    return may_be_equal(size, place) and (size == 1) == (place == 1)


def _holds_indices(node: Any, rank: int) -> bool:
    type_ = ir_type(node) if isinstance(node, Node) else None
    return isinstance(type_, TensorType) and type_.rank == rank and type_.dtype.startswith("int")


def _arange_offset(index: Node) -> Any:
    """The scalar in `arange(count) + scalar`."""
    if index.target is not aten.add.Tensor or index.kwargs:
        return None
    sides: Any = index.args
    for steps, first in (sides, sides[::-1]):
        counts = getattr(steps, "target", None) is torch.ops.prims.iota.default
        if counts and (steps.kwargs["start"], steps.kwargs["step"]) == (0, 1):
            return first if _holds_indices(first, rank=0) else None
    return None


def fill(call: Call) -> Op[Any]:
    """`where` with a number on one side. If both sides have one, the lower is the filling."""
    if call.node.target is not aten.where.self:
        raise NotCore
    mask, *sides = map(call.argument, range(3))
    numbers = [number_of(side) for side in sides]
    if all(number is None for number in numbers):
        raise NotCore
    filled = min((number, side) for side, number in enumerate(numbers) if number is not None)[1]
    kept, number = numbers[1 - filled], numbers[filled]
    filling = core.Filling(where=not filled, number=None if number == -math.inf else finite(number))
    operands = call.promoted(sides[1 - filled] if kept is None else kept), call.value(mask)
    return call.make(core.Fill, *operands, attrs=filling)


def number_of(node: Any, any_shape: bool = False) -> float | None:
    """That of a constant, as its type rounds it."""
    if not isinstance(node, Node):
        return None
    if node.target is aten.scalar_tensor.default:
        number = node.args[0]
    elif node.target is aten.full.default and (any_shape or not node.args[0]):
        number = node.args[1]
    else:
        return None
    if not isinstance(number, int | float):
        return None
    with internals.unset_fake_temporarily():
        exact = torch.tensor(number, dtype=torch.float64, device="cpu")
        return float(exact.to(node.meta["val"].dtype))
