"""Registers each fused op as `torch.ops.opgraft.<pattern>(operands, spec)`.

Inductor treats them as opaque calls. An op with `updates` also has the mutable form
`<pattern>_in_place(operands, written, spec)`, where `written` are its last operands.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opgraft.ir.fused import FUSED_OPS
from opgraft.runtime import site_checks
from opgraft.runtime.launch import Tensors, allocate, decode, run, run_in_place

_LIBRARY = torch.library.Library("opgraft", "DEF")
_TAGS = (torch.Tag.flexible_layout,)
"""Kernels read strides at launch, so Inductor need not copy an operand into any layout."""


def _fake(pattern: str, operands: Tensors, spec: str) -> Tensors:
    kind = FUSED_OPS[pattern]
    attrs, decoded = decode(kind, spec)
    results = kind.result_shapes(attrs, [operand.shape for operand in operands])
    return allocate(results, decoded, operands[0].device)


def _joined(
    call: Callable[[Tensors, str], Tensors], operands: Tensors, written: Tensors, spec: str
) -> torch.Tensor:
    return call([*operands, *written], spec)[0]


def _register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgraft::{name}", fake, lib=_LIBRARY)


for _pattern, _kind in FUSED_OPS.items():
    _register(
        f"{_pattern}(Tensor[] operands, str spec) -> Tensor[]",
        partial(run, _pattern),
        partial(_fake, _pattern),
    )
    if _kind.updates:
        _register(
            f"{_pattern}_in_place(Tensor[] operands, Tensor(a!)[] written, str spec) -> Tensor",
            partial(_joined, partial(run_in_place, _pattern)),
            partial(_joined, partial(_fake, _pattern)),
        )
_register(
    "checked(Tensor[] operands, str spec, str pattern, Tensor[] tensors, SymInt[] sizes, "
    "int number) -> Tensor[]",
    site_checks.run,
    lambda operands, spec, pattern, *_: _fake(pattern, operands, spec),
)
