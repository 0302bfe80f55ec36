"""A graph is one flat block of ops in a `builtin.module`. These act on it as a whole."""

from __future__ import annotations

from typing import Any, cast

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from opgraft.ir.core import CORE
from opgraft.ir.fused import FUSED
from opgraft.ir.op import Op


def new_context() -> Context:
    context = Context()
    for dialect in (Builtin, CORE, FUSED):
        context.load_dialect(dialect)
    return context


def ops_of(module: ModuleOp) -> list[Op[Any]]:
    return cast(list[Op[Any]], list(module.ops))


def verify(module: ModuleOp) -> None:
    """Check each op, and that no value is used before its definition, which xDSL would accept."""
    defined: set[object] = set()
    for op in module.ops:
        if not isinstance(op, Op) or "attrs" not in op.properties:
            raise VerifyException(f"{op.name}: expected a core or fused op in its short form")
        in_order = all(operand.owner in defined for operand in op.operands)
        op.require(in_order, "uses a value before its definition")
        op.require(op.host is None or len(op.host) == len(op.results), "needs host ids per result")
        op.verify_()
        defined.add(op)


def restore_order(module: ModuleOp) -> None:
    """Move each op that is used too early up before its first user."""
    block = module.body.block
    placed: dict[Operation, None] = {}
    pending = list(reversed(block.ops))
    while pending:
        op = pending[-1]
        missing = [cast(Operation, v.owner) for v in op.operands if v.owner not in placed]
        if missing:
            pending += missing
        else:
            placed.setdefault(pending.pop())
    for op in placed:
        block.add_op(block.detach_op(op))
