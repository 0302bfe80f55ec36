"""Runs a fused op as the torch ops that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor
from xdsl.ir import Operation, SSAValue

from opgraft.hosts.fx.emitter import emit
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Op


def run_expansion(
    op: FusedOp[Any],
    operands: Sequence[Tensor],
    call: Callable[..., Any] = lambda target, *arguments: target(*arguments),
) -> list[Tensor]:
    values: dict[SSAValue, Any] = dict(zip(op.operands, operands, strict=True))
    steps: list[Operation] = []
    results = op.expand(CoreBuilder(steps.append))
    for step in cast(list[Op[Any]], steps):
        values[step.result] = emit(step, [values[value] for value in step.operands], call, int)
    while steps:
        steps.pop().erase()  # Each is a use of the op's operands, which outlive this call.
    return [values[result] for result in results]
