"""Calls a user's kernel, with contiguous operands and on their device."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opgraft.common.extras import Unavailable
from opgraft.ir.fused.custom import CustomOp
from opgraft.runtime.launchers import Call, Launcher, triton_process


def launcher(call: Call) -> Launcher:
    op, family, device = call.op, call.kernel.family, call.device
    assert isinstance(op, CustomOp)
    kernel = op.definition.kernels[family]
    if call.needs_interpreter_process:
        kernel = partial(_through_interpreter, _importable_name(kernel))
    # The interpreter truncates to bf16, where a GPU rounds.
    rounds_here = (family, device.type, op.attrs.dtype) == ("triton", "cpu", "bf16")
    names, scalars = op.operand_names(op.attrs), op.attrs.numbers | call.kernel.params

    def launched(tensors: Sequence[torch.Tensor]) -> None:
        *operands, result = tensors
        out = torch.empty_like(result, dtype=torch.float32) if rounds_here else result
        named = {name: t.detach().contiguous() for name, t in zip(names, operands, strict=True)}
        with torch.accelerator.device_index(None if device.type == "cpu" else device.index):
            returned = kernel(**named, **scalars, out=out)
        if isinstance(returned, torch.Tensor) and returned.data_ptr() != out.data_ptr():
            raise TypeError(f"the kernel of {op.pattern()} returned a tensor: write it into `out`")
        if rounds_here:
            result.copy_(out)

    return launched


def _importable_name(kernel: Any) -> str:
    name = f"{getattr(kernel, '__module__', '__main__')}:{getattr(kernel, '__qualname__', '<')}"
    if name.startswith("__main__:") or "<" in name:
        raise Unavailable(
            "Triton's interpreter runs in a process of its own, which cannot import your kernel. "
            "Make it a top-level function of a module, or set TRITON_INTERPRET=1"
        )
    return name


def _through_interpreter(kernel: str, /, *, out: torch.Tensor, **named: Any) -> None:
    out.copy_(triton_process.call(True, f"{__name__}:_called", kernel, named, out))


def _called(kernel: str, named: dict[str, Any], out: torch.Tensor) -> torch.Tensor:
    pkgutil.resolve_name(kernel)(**named, out=out)
    return out
