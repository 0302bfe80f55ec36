"""Reads the spec of a call, holds its operands to the op, and lays out its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch

from opgraft.declarations.views import Matrix, Strided, Views
from opgraft.hosts.fx.types import TORCH_DTYPES, dtype_name
from opgraft.ir.fused import FUSED_OPS, FusedOp
from opgraft.ir.op import Attrs
from opgraft.ir.schedule import Spec
from opgraft.ir.types import TensorType

Tensors = list[torch.Tensor]
Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def layouts_of(tensors: Sequence[torch.Tensor]) -> list[Layout]:
    return [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]


def compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, and without the rest of its storage."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1]).clone()
    return memory.as_strided(tensor.shape, tensor.stride())


def decode(kind: type[FusedOp[Any]], text: str) -> tuple[Attrs, Spec]:
    spec = msgspec.json.decode(text, type=Spec)
    return msgspec.convert(spec.attrs, kind.attrs_type), spec


def checked_op(kind: type[FusedOp[Any]], attrs: Attrs, layouts: Sequence[Layout]) -> FusedOp[Any]:
    """Kernels trust their operands, so hold the real ones to the op's own verifier."""
    if len(devices := {str(device) for *_, device in layouts}) > 1:
        raise ValueError(f"{kind.name}: the operands are on {' and '.join(sorted(devices))}")
    return kind.from_types(attrs, [TensorType.of(s, dtype_name(t)) for s, _, t, _ in layouts])


def allocate(
    results: Mapping[str, tuple[Sequence[Any], str]], spec: Spec, device: torch.device
) -> Tensors:
    orders = spec.orders or [tuple(range(len(shape))) for shape, _ in results.values()]
    return [
        torch.empty_permuted(shape, order, dtype=TORCH_DTYPES[dtype], device=device)
        for (shape, dtype), order in zip(results.values(), orders, strict=True)
    ]


def prepared(
    pattern: str, spec_text: str, layouts: Sequence[Layout]
) -> tuple[FusedOp[Any], Spec, Tensors]:
    """The op on these operands, its spec, and its fresh results on the meta device."""
    kind = FUSED_OPS[pattern]
    attrs, spec = decode(kind, spec_text)
    op = checked_op(kind, attrs, layouts)
    results = kind.result_shapes(attrs, [shape for shape, *_ in layouts])
    like = allocate(results, spec, torch.device("meta"))
    return op, spec, like[: len(like) - len(kind.updates)]


def views_of(op: FusedOp[Any], layouts: Sequence[Layout]) -> Views:
    """`layouts` are those of the operands and then of the results that are not `updates`."""
    names = (*op.named_operands, *(name for name in op.named_results if name not in op.updates))
    return {
        name: view_of(op, name, layout) or Matrix.contiguous(dtype_name(layout[2]), layout[0])
        for name, layout in zip(names, layouts, strict=True)
    }


def view_of(op: FusedOp[Any], name: str, layout: Layout) -> Strided | Matrix | None:
    """None if the tensor must be copied first."""
    (shape, strides, dtype, _), view = layout, Strided if op.is_strided(name) else Matrix.fold
    return view(dtype_name(dtype), tuple(shape), strides)
