"""Registers each fused op as `torch.ops.opgraft.<pattern>(operands, spec)`.

Inductor treats them as opaque calls.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from opgraft.ir.fused import FUSED_OPS, FusedOp
from opgraft.runtime.launch import Tensors, allocate, decode, run

_LIBRARY = torch.library.Library("opgraft", "DEF")
_TAGS = (torch.Tag.flexible_layout,)
"""Kernels read strides at launch, so Inductor need not copy an operand into any layout."""


def _register(kind: type[FusedOp[Any]]) -> None:
    pattern = kind.pattern()

    def fake(operands: Tensors, spec: str) -> Tensors:
        attrs, decoded = decode(kind, spec)
        results = kind.result_shapes(attrs, [operand.shape for operand in operands])
        return allocate(results, decoded, operands[0].device)

    _LIBRARY.define(f"{pattern}(Tensor[] operands, str spec) -> Tensor[]", tags=_TAGS)
    _LIBRARY.impl(pattern, functools.partial(run, pattern), "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgraft::{pattern}", fake, lib=_LIBRARY)


for _kind in FUSED_OPS.values():
    _register(_kind)
