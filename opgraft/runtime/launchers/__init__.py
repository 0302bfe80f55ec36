"""Each module's `launcher(call)` gives a function of the call's operands and then its results."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opgraft.declarations.views import Views
from opgraft.ir.fused import FusedOp
from opgraft.kernels.instances import instantiate

Launcher = Callable[[Sequence[torch.Tensor]], object]


class Call(NamedTuple):
    """One op at the sizes and strides of real tensors."""

    op: FusedOp[Any]
    spec: str
    kernel: Any
    views: Views
    device: torch.device
    immutable_weights: bool = False
    """Whether no kernel that may still be running writes them."""

    def instance(self) -> Any:
        return instantiate(self.op.attrs, self.kernel, self.views)

    @property
    def needs_interpreter_process(self) -> bool:
        on_cpu = (self.kernel.family, self.device.type) == ("triton", "cpu")
        return on_cpu and not triton_interprets()


def triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
