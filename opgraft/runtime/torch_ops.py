"""Registers each fused op as `torch.ops.opgraft.<pattern>(operands, spec)`.

Inductor treats them as opaque calls. An op with `updates` also has the mutable form
`<pattern>_in_place(operands, written, spec)`, where `written` are its last operands.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch

from opgraft.hosts.fx import internals
from opgraft.ir.fused import FUSED_OPS

_LIBRARY = torch.library.Library("opgraft", "DEF")
_TAGS = (torch.Tag.flexible_layout,)
"""Kernels read strides at launch, so Inductor need not copy an operand into any layout."""
_BACKENDS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
_after_autograd = functools.cache(partial(internals.resolve, "after_autograd_keyset"))

_defined: set[str] = set()


def register() -> None:
    """Those that are not yet known to torch."""
    run, run_in_place, fake = (_late(name) for name in ("run", "run_in_place", "fake"))
    for pattern, kind in FUSED_OPS.items():
        schema = f"{pattern}(Tensor[] operands, str spec) -> Tensor[]"
        define(schema, partial(run, pattern), partial(fake, pattern), refuses_gradients=True)
        if kind.updates:
            define(
                f"{pattern}_in_place(Tensor[] operands, Tensor(a!)[] written, str spec) -> Tensor",
                partial(_joined, run_in_place, pattern),
                partial(_joined, fake, pattern),
            )
    define("no_gradient(Tensor gradient) -> Tensor", _refuse, lambda like: like.new_empty(()))


def define_replay(results: int, writes: bool) -> str:
    """Returns its name, whose capital keeps it apart from any pattern's.

    torch cannot functionalise an op that writes and returns a list, so each count has its own.
    """
    run, fake = (_late(name, "replay") for name in ("run", "fake"))
    if not writes:
        define("Replay(Tensor[] operands, SymInt[] sizes, str spec) -> Tensor[]", run, fake)
        return "Replay"
    name, returned = f"Replay_in_place_{results}", ", ".join(["Tensor"] * results)
    schema = f"{name}(Tensor[] operands, Tensor(a!)[] written, SymInt[] sizes, str spec)"
    define(f"{schema} -> ({returned})", partial(as_in_place, run), partial(as_in_place, fake))
    return name


def as_in_place(
    replay: Callable[..., Any], operands: Any, written: Any, sizes: Any, spec: str
) -> Any:
    results = replay([*operands, *written], sizes, spec)
    return results[0] if len(results) == 1 else tuple(results)


def _late(name: str, module: str = "launch") -> Callable[..., Any]:
    """This module may be loaded in the middle of one of torch's imports, and the rest may not."""
    function = functools.cache(partial(pkgutil.resolve_name, f"opgraft.runtime.{module}:{name}"))
    return lambda *arguments: function()(*arguments)


def _joined(call: Callable[..., Any], pattern: str, operands: Any, written: Any, spec: str) -> Any:
    return call(pattern, [*operands, *written], spec)[0]


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], refuses_gradients: bool = False
) -> None:
    if schema not in _defined:
        name = _LIBRARY.define(schema, tags=_TAGS)
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"opgraft::{name}", fake, lib=_LIBRARY)
        if refuses_gradients:
            op = getattr(torch.ops.opgraft, name).default
            _LIBRARY.impl(name, partial(_autograd, op, real), "Autograd", with_keyset=True)
        _defined.add(schema)


def _autograd(op: Any, real: Callable[..., Any], keys: Any, operands: Any, spec: str) -> Any:
    """Without this, torch drops the gradient. `register_autograd` would cost each call 8 µs."""
    below = keys & _after_autograd()
    call = real if below.highestPriorityTypeId() in _BACKENDS else partial(op.redispatch, below)
    if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
        return list(_NoGradient.apply(call, spec, *operands))  # type: ignore[no-untyped-call]
    return call(operands, spec)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[..., Any], spec: str, *operands: torch.Tensor) -> Any:
        ctx.types = [(t.dtype, t.shape) if t.requires_grad else None for t in operands]
        return tuple(call([*operands], spec))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        """An op raises, since torch.compile traces this even if it never runs."""
        never = torch.ops.opgraft.no_gradient(gradients[0])
        return None, None, *(type_ and never.to(type_[0]).expand(type_[1]) for type_ in ctx.types)


def _refuse(gradient: torch.Tensor) -> NoReturn:
    raise RuntimeError("opgraft's ops have no gradients. Train the program that was not rewritten")


register()
