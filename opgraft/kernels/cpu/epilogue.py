from __future__ import annotations

from collections.abc import Mapping, Sequence

from opgraft.ir.fused.epilogue import Step
from opgraft.kernels.cpu.instance import Call, tensor
from opgraft.kernels.views import Matrix, Strided


def epilogue(
    steps: Sequence[Step], names: Sequence[str | None], views: Mapping[str, Matrix | Strided]
) -> Call:
    calls = [
        Call(f"step<Kind::{step.kind}, {step.dtype}>", [tensor(views, name), step.epsilon])
        for step, name in zip(steps, names, strict=True)
    ]
    return Call("epilogue", calls)
