"""Runs an excerpt of an FX graph eagerly, as it is written or in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Interpreter

from opgraft.runtime.checks.float64 import array_of, call_in_float64


def compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, and without the rest of its storage."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1]).clone()
    return memory.as_strided(tensor.shape, tensor.stride())


class EagerRun(Interpreter):
    def arrays(self, inputs: Sequence[Any]) -> list[Any]:
        return [array_of(result) for result in self.run(*inputs)]

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.ops.aten.view_as_complex.default:
            # Inductor may have given its input other strides than were traced.
            args = (args[0].clone(memory_format=torch.contiguous_format),)
        return self.call(target, *args, **kwargs)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)


class Float64Run(EagerRun):
    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_in_float64(target, *args, **kwargs)
