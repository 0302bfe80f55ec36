"""Registers each fused op as `torch.ops.opgraft.<pattern>(operands, spec)`.

Inductor treats them as opaque calls.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opgraft.ir.fused import FUSED_OPS
from opgraft.runtime import site_checks
from opgraft.runtime.launch import Tensors, allocate, decode, run

_LIBRARY = torch.library.Library("opgraft", "DEF")
_TAGS = (torch.Tag.flexible_layout,)
"""Kernels read strides at launch, so Inductor need not copy an operand into any layout."""


def _fake(pattern: str, operands: Tensors, spec: str) -> Tensors:
    kind = FUSED_OPS[pattern]
    attrs, decoded = decode(kind, spec)
    results = kind.result_shapes(attrs, [operand.shape for operand in operands])
    return allocate(results, decoded, operands[0].device)


def _register(name: str, more: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(f"{name}(Tensor[] operands, str spec{more}) -> Tensor[]", tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgraft::{name}", fake, lib=_LIBRARY)


for _pattern in FUSED_OPS:
    _register(_pattern, "", partial(run, _pattern), partial(_fake, _pattern))
_register(
    "checked",
    ", str pattern, Tensor[] tensors, SymInt[] sizes, int number",
    site_checks.run,
    lambda operands, spec, pattern, *_: _fake(pattern, operands, spec),
)
