"""Runs a pattern over a graph. Nothing is edited before its match has succeeded."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead
from xdsl.utils.exceptions import VerifyException

from opgraft.ir.fused import FusedOp
from opgraft.ir.module import ops_of, restore_order
from opgraft.ir.op import Op, host_ids
from opgraft.ir.remarks import Remark
from opgraft.ir.types import ELEMENT_BYTES, type_of


class NearMiss(Exception):
    """It looks like the pattern, but a condition fails. The message says which, to the user."""


class Match(NamedTuple):
    attrs: Any
    operands: Sequence[SSAValue]
    replaces: Sequence[SSAValue]
    """What each result of the fused op stands for."""


class MatchPass(ModulePass):
    fused: ClassVar[type[FusedOp[Any]]]

    @abstractmethod
    def match(self, anchor: Op[Any]) -> Match | None:
        """The pattern around `anchor`. Returns None if it is nothing like it, or a `NearMiss`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for anchor in ops_of(op):
            if anchor.parent is None:
                continue
            try:
                if match := self.match(anchor):
                    self._replace(anchor, match)
            except NearMiss as miss:
                anchor.remark = Remark(self.fused.pattern(), str(miss), _first_id(anchor.result))
        restore_order(op)

    def _replace(self, anchor: Op[Any], match: Match) -> None:
        fused = self.fused.from_operands(match.attrs, match.operands)
        try:
            fused.verify_()
        except VerifyException as error:
            fused.erase()
            raise NearMiss(str(error).removeprefix(f"{fused.name}: ")) from None
        fused.remark = Remark(fused.pattern(), at=_first_id(anchor.result, *match.replaces))
        if any(ids := tuple(map(host_ids, match.replaces))):
            fused.host = ids
        owners = [value.owner for value in match.replaces if isinstance(value.owner, Operation)]
        Rewriter.insert_op(fused, InsertPoint.before(owners[0]))
        for old, new in zip(match.replaces, fused.results, strict=True):
            new.name_hint = old.name_hint
            old.replace_all_uses_with(new)
        _erase_if_dead(owners)


def require_kernel_dtype(value: SSAValue) -> None:
    if (dtype := type_of(value).dtype) not in ELEMENT_BYTES:
        raise NearMiss(f"it computes in {dtype}, and the kernels take bf16, fp16 and fp32")


def _first_id(*values: SSAValue) -> str | None:
    return next((id_ for value in values for id_ in host_ids(value)), None)


def _erase_if_dead(ops: list[Operation]) -> None:
    """Done at once, so that the next match counts only live users."""
    while ops:
        op = ops.pop()
        if op.parent and is_trivially_dead(op):
            ops += [value.owner for value in op.operands if isinstance(value.owner, Operation)]
            Rewriter.erase_op(op)
