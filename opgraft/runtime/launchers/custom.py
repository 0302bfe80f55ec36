"""Calls a user's kernel, with contiguous operands and on their device."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opgraft.common.extras import Unavailable
from opgraft.ir.fused.custom import CustomOp
from opgraft.ir.schedule import Schedule
from opgraft.runtime.launchers import triton_process


def launcher(
    op: CustomOp, schedule: Schedule, device: torch.device, elsewhere: bool
) -> Callable[[Sequence[torch.Tensor]], None]:
    """It takes the operands and then the result. `elsewhere` is in Triton's interpreter."""
    kernel = op.definition.kernels[schedule.kernels]
    if elsewhere:
        kernel = partial(_through_interpreter, _importable_name(kernel))
    # The interpreter truncates to bf16, where a GPU rounds.
    rounds_here = (schedule.kernels, device.type, op.attrs.dtype) == ("triton", "cpu", "bf16")
    names, scalars = op.operand_names(op.attrs), op.attrs.numbers | schedule.variants[0].params

    def call(tensors: Sequence[torch.Tensor]) -> None:
        *operands, result = tensors
        out = torch.empty_like(result, dtype=torch.float32) if rounds_here else result
        named = {name: t.detach().contiguous() for name, t in zip(names, operands, strict=True)}
        with torch.accelerator.device_index(None if device.type == "cpu" else device.index):
            returned = kernel(**named, **scalars, out=out)
        if isinstance(returned, torch.Tensor) and returned.data_ptr() != out.data_ptr():
            raise TypeError(f"the kernel of {op.pattern()} returned a tensor: write it into `out`")
        if rounds_here:
            result.copy_(out)

    return call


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
