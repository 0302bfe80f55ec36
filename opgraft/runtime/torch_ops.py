"""Registers each fused op as `torch.ops.opgraft.<pattern>(operands, spec)`.

Inductor treats them as opaque calls. An op with `updates` also has the mutable form
`<pattern>_in_place(operands, written, spec)`, where `written` are its last operands.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opgraft.ir.fused import FUSED_OPS

_LIBRARY = torch.library.Library("opgraft", "DEF")
_TAGS = (torch.Tag.flexible_layout,)
"""Kernels read strides at launch, so Inductor need not copy an operand into any layout."""

_defined: set[str] = set()


def register() -> None:
    """Those that are not yet known to torch."""
    run, run_in_place, fake = (_late(f"launch:{name}") for name in ("run", "run_in_place", "fake"))
    for pattern, kind in FUSED_OPS.items():
        schema = f"{pattern}(Tensor[] operands, str spec) -> Tensor[]"
        _define(schema, partial(run, pattern), partial(fake, pattern))
        if kind.updates:
            _define(
                f"{pattern}_in_place(Tensor[] operands, Tensor(a!)[] written, str spec) -> Tensor",
                partial(_joined, run_in_place, pattern),
                partial(_joined, fake, pattern),
            )
    _define(
        "checked(Tensor[] operands, str spec, str pattern, Tensor[] tensors, SymInt[] sizes, "
        "int number) -> Tensor[]",
        _late("checks.site_checks:run"),
        lambda operands, spec, pattern, *_: fake(pattern, operands, spec),
    )


def _late(name: str) -> Callable[..., Any]:
    """This module may be loaded in the middle of one of torch's imports, and the rest may not."""
    function = functools.cache(partial(pkgutil.resolve_name, f"opgraft.runtime.{name}"))
    return lambda *arguments: function()(*arguments)


def _joined(call: Callable[..., Any], pattern: str, operands: Any, written: Any, spec: str) -> Any:
    return call(pattern, [*operands, *written], spec)[0]


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    if schema not in _defined:
        name = _LIBRARY.define(schema, tags=_TAGS)
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"opgraft::{name}", fake, lib=_LIBRARY)
        _defined.add(schema)


register()
