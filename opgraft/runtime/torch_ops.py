"""Registers each fused op as `torch.ops.opgraft.<pattern>(operands, spec)`.

Inductor treats them as opaque calls. The first call with given sizes and strides checks them and
binds a kernel; later ones only allocate and launch.
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
from xdsl.utils.exceptions import VerifyException

from opgraft.hosts.fx.types import TORCH_DTYPES, dtype_name
from opgraft.ir import core
from opgraft.ir.fused import FUSED_OPS, FusedOp
from opgraft.ir.op import Attrs
from opgraft.ir.schedule import Spec
from opgraft.ir.types import TensorType
from opgraft.kernels.matrix import Matrix
from opgraft.runtime import cpu_launch, triton_launch

Tensors = list[torch.Tensor]
Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]
Results = Sequence[tuple[Sequence[Any], str]]

_LIBRARY = torch.library.Library("opgraft", "DEF")
_TAGS = (torch.Tag.flexible_layout,)
"""Kernels read strides at launch, so Inductor need not copy an operand into any layout."""


def run(pattern: str, operands: Tensors, spec: str) -> Tensors:
    layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in operands]
    return _bind(pattern, spec, *layouts)(operands)


def _register(kind: type[FusedOp[Any]]) -> None:
    pattern = kind.pattern()

    def fake(operands: Tensors, spec: str) -> Tensors:
        attrs, _ = _decode(kind, spec)
        results = kind.result_shapes(attrs, [operand.shape for operand in operands])
        return _allocate(list(results.values()), operands[0].device)

    _LIBRARY.define(f"{pattern}(Tensor[] operands, str spec) -> Tensor[]", tags=_TAGS)
    _LIBRARY.impl(pattern, functools.partial(run, pattern), "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgraft::{pattern}", fake, lib=_LIBRARY)


def _allocate(results: Results, device: torch.device) -> Tensors:
    return [
        torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device) for shape, dtype in results
    ]


def _allocator(results: Results, device: torch.device) -> Callable[[], Tensors]:
    """`_allocate`, on a CPU through Inductor's own shortcut, which takes a third of the time."""
    if device.type != "cpu":
        return functools.partial(_allocate, results, device)
    like = [(tuple(t.shape), t.stride(), t.dtype) for t in _allocate(results, torch.device("meta"))]
    empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    return lambda: [empty(*layout) for layout in like]


def _decode(kind: type[FusedOp[Any]], text: str) -> tuple[Attrs, Spec]:
    spec = msgspec.json.decode(text, type=Spec)
    return msgspec.convert(spec.attrs, kind.attrs_type), spec


@functools.lru_cache(maxsize=4096)
def _bind(pattern: str, spec_text: str, *layouts: Layout) -> Callable[[Tensors], Tensors]:
    kind = FUSED_OPS[pattern]
    attrs, spec = _decode(kind, spec_text)
    _check(kind, attrs, layouts)
    results = kind.result_shapes(attrs, [shape for shape, *_ in layouts])
    device = layouts[0][3]
    allocate = _allocator(list(results.values()), device)
    if any(0 in shape for shape, _ in results.values()):
        return lambda operands: allocate()

    matrices: dict[str, Matrix] = {}
    to_copy = []
    for name, (shape, strides, dtype, _) in zip(kind.operand_names(attrs), layouts, strict=True):
        folded = Matrix.fold(dtype_name(dtype), shape, strides)
        matrices[name] = folded or Matrix.contiguous(dtype_name(dtype), shape)
        to_copy.append(folded is None)
    matrices |= {name: Matrix.contiguous(dtype, shape) for name, (shape, dtype) in results.items()}
    launch = _launcher(pattern, attrs, spec, matrices, device)

    def call(operands: Tensors) -> Tensors:
        outputs = allocate()
        launch(operands + outputs)
        return outputs

    def copy_and_call(operands: Tensors) -> Tensors:
        return call(
            [t.contiguous() if copy else t for t, copy in zip(operands, to_copy, strict=True)]
        )

    return copy_and_call if any(to_copy) else call


def _check(kind: type[FusedOp[Any]], attrs: Attrs, layouts: Sequence[Layout]) -> None:
    """Kernels trust their operands, so hold the real ones to the op's own verifier."""
    if len(devices := {str(device) for *_, device in layouts}) > 1:
        raise ValueError(f"{kind.name}: the operands are on {' and '.join(sorted(devices))}")
    types = [TensorType.of(shape, dtype_name(dtype)) for shape, _, dtype, _ in layouts]
    try:
        kind.of([core.Input.of((), [type_]).result for type_ in types], (), attrs).check_operands()
    except VerifyException as error:
        raise ValueError(str(error)) from None


def _launcher(
    pattern: str, attrs: Attrs, spec: Spec, matrices: dict[str, Matrix], device: torch.device
) -> Callable[[Tensors], object]:
    family = spec.schedule.kernels
    if device.type != device_type_for(family):
        raise ValueError(f"fused.{pattern}: {family} kernels cannot run on {device}")
    variant = spec.schedule.variant_for(matrices["out"].rows)
    # Imported by name, so that a CPU-only machine needs no Triton.
    kernel = importlib.import_module(f"opgraft.kernels.{family}.{pattern}")
    instance = kernel.instantiate(attrs, variant, matrices)
    if family == "cpu":
        return cpu_launch.launcher(instance)
    return triton_launch.launcher(instance, list(matrices), device)


def device_type_for(kernels: str) -> str:
    """Where the tensors of a family of kernels must be."""
    return "cpu" if kernels == "cpu" or os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


for _kind in FUSED_OPS.values():
    _register(_kind)
