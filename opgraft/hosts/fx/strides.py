"""Questions about a traced tensor's strides. None of them adds a guard."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from xdsl.ir import SSAValue

from opgraft.hosts.fx.internals import expr_of, hint_of
from opgraft.ir.host import Facts

_ANY_LARGE_SIZE = 1 << 12


class RealStrides(Facts):
    """For an op with no graph, whose operands are at hand."""

    def __init__(self, tensors: Mapping[SSAValue, torch.Tensor]) -> None:
        self.tensors = tensors

    def contiguous_axis(self, value: SSAValue) -> int | None:
        return contiguous_axis(self.tensors[value])


def contiguous_axis(tensor: torch.Tensor) -> int | None:
    dense = [axis for axis in range(tensor.ndim) if _is_one(tensor.stride()[axis])]
    # A lone row has any stride, so prefer an axis that has neighbours.
    return max(dense, key=lambda axis: not _is_one(tensor.shape[axis]), default=None)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """A dense tensor's axes, outermost first. Those of size 1 stay where they are."""
    long = [axis for axis in range(tensor.ndim) if not _is_one(tensor.shape[axis])]
    by_stride = iter(sorted(long, key=lambda axis: -_magnitude(tensor.stride()[axis])))
    return [next(by_stride) if axis in long else axis for axis in range(tensor.ndim)]


def _magnitude(stride: int | torch.SymInt) -> int:
    """Each dense stride is a multiple of the next, so any valid sizes put them in one order."""
    if isinstance(stride, int):
        return stride
    if (hint := hint_of(stride)) is not None:
        return int(hint)
    expression = expr_of(stride)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _ANY_LARGE_SIZE)))


def _is_one(size: int | torch.SymInt) -> bool:
    return statically_known_true(size == 1)
