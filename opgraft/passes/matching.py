"""Runs a pattern over a graph."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar

from msgspec.structs import replace
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import VerifyException

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.module import ops_of, restore_order
from opgraft.ir.op import Op, Remark
from opgraft.ir.types import KERNEL_DTYPES, type_of
from opgraft.passes.draft import Draft, Match, first_host_id


class NearMiss(Exception):
    """It looks like the pattern, but a condition fails. The message says which, to the user."""


class MatchPass(ModulePass):
    pattern: ClassVar[str]
    last_first: ClassVar[bool] = False
    """For a pattern whose larger forms contain its smaller ones."""
    repeats: ClassVar[bool] = False
    """For a pattern whose sites may share their anchor."""

    @abstractmethod
    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        """The pattern around `anchor`. Returns None if it is nothing like it, or a `NearMiss`.

        `build` makes the views that the operands need.
        """

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for anchor in ops_of(op)[:: -1 if self.last_first else 1]:
            try:
                matched = self._matched(anchor)
            except NearMiss as miss:
                add_remark(anchor, Remark(self.pattern, str(miss), place_of(anchor)))
                continue
            with suppress(NearMiss):
                while matched and self.repeats:
                    matched = self._matched(anchor)
        restore_order(op)

    def _matched(self, anchor: Op[Any]) -> bool:
        with Draft() as draft:
            if match := self.match(anchor, draft.build) if anchor.parent else None:
                _replace(anchor, match, draft)
        return match is not None


def add_remark(op: Op[Any], remark: Remark) -> None:
    """In place of an earlier one on the same pattern."""
    op.remarks = (*(r for r in op.remarks or () if r.pattern != remark.pattern), remark)


def place_of(op: Operation) -> str | None:
    """A step inside one of the host's nodes has no id, but leads to that node's result."""
    while not (place := first_host_id(op.results)):
        if not (users := [use.operation for result in op.results for use in result.uses]):
            break
        op = users[0]
    return place


def require_kernel_dtype(value: SSAValue) -> None:
    if (dtype := type_of(value).dtype) not in KERNEL_DTYPES:
        raise NearMiss(f"it computes in {dtype}, and the kernels take bf16, fp16 and fp32")


def require_no_rounding(ops: Iterable[Operation], dtype: str) -> None:
    """But to `dtype`, which kernels may do or leave out, as Inductor does."""
    for op in ops:
        if isinstance(op, core.Cast) and op.type.dtype not in (dtype, "fp32", "fp64"):
            raise NearMiss(f"it rounds to {op.type.dtype} on the way, and the kernels do not")


def _replace(anchor: Op[Any], match: Match, draft: Draft) -> None:
    try:
        fused = draft.add(match)
    except VerifyException as error:
        raise NearMiss(str(error).removeprefix(f"{match.kind.name}: ")) from None
    at = first_host_id([anchor.result, *match.replaces]) or place_of(anchor)
    fused.remarks = tuple(replace(remark, at=at) for remark in fused.site_remarks())
    draft.commit(fused.results, match.replaces)
