"""Runs a fused op as the torch ops that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from xdsl.ir import SSAValue

from opgraft.hosts.fx.emitter import emit
from opgraft.ir.fused import FusedOp


def run_expansion(
    op: FusedOp[Any],
    operands: Sequence[Tensor],
    call: Callable[..., Any] = lambda target, *arguments: target(*arguments),
) -> list[Tensor]:
    values: dict[SSAValue, Any] = dict(zip(op.operands, operands, strict=True))
    with op.expanded() as (steps, results):
        for step in steps:
            values[step.result] = emit(step, [values[value] for value in step.operands], call, int)
    return [values[result] for result in results]
