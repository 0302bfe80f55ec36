"""A rewrite in the making. The graph is not edited before the whole of it is known to be right."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Remark, host_ids


class Veto(Protocol):
    def __call__(self, op: FusedOp[Any], /, for_now: bool = False) -> str | None:
        """Why a merged op would not be scheduled. None if it would.

        One that is only `for_now`, on its way into a larger merge, need not be profitable.
        """


class Match(NamedTuple):
    kind: type[FusedOp[Any]]
    attrs: Any
    operands: Sequence[SSAValue]
    replaces: Sequence[SSAValue]
    """What each result of the fused op stands for: the same elements, in any shape."""


class Draft:
    """Holds new ops until `commit`. Leaving its `with` block drops those that it still holds."""

    def __init__(self) -> None:
        self.ops: list[Operation] = []
        self.build = CoreBuilder(self.ops.append)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self.ops:
            self.ops.pop().erase()

    def add(self, match: Match) -> FusedOp[Any]:
        """Raises `VerifyException` if the operands do not fit the op."""
        fused = match.kind.from_operands(match.attrs, match.operands)
        self.ops.append(fused)
        fused.verify_()
        if any(ids := tuple(map(host_ids, match.replaces))):
            fused.host = ids
        return fused

    def commit(self, results: Sequence[SSAValue], replaces: Sequence[SSAValue]) -> None:
        """Ops may now be out of order, until `restore_order`."""
        owners = [value.owner for value in replaces if isinstance(value.owner, Operation)]
        for old, new in zip(replaces, results, strict=True):
            replacement = new
            if old.type != new.type:
                reshape = core.Reshape.of([new], [old.type])
                reshape.host = (host_ids(old),) if host_ids(old) else None
                replacement = self.build.add_op(reshape)
            replacement.name_hint = old.name_hint
            old.replace_all_uses_with(replacement)
        added, self.ops[:] = list(self.ops), []
        Rewriter.insert_op(added, InsertPoint.before(owners[0]))
        _erase_if_dead([*owners, *added])


def first_host_id(values: Iterable[SSAValue]) -> str | None:
    return next((id_ for value in values for id_ in host_ids(value)), None)


def _erase_if_dead(ops: list[Operation]) -> None:
    """Done at once, so that the next match counts only live users."""
    while ops:
        op = ops.pop()
        if op.parent and is_trivially_dead(op):
            ops += [value.owner for value in op.operands if isinstance(value.owner, Operation)]
            Rewriter.erase_op(op)


def merge(draft: Draft, match: Match, parts: Iterable[FusedOp[Any]], veto: Veto) -> Any:
    """The op of `match`, which takes over the sites of `parts`. None if it is vetoed."""
    merged = draft.add(match)
    merged.remarks = sites_of(parts)
    if veto(merged):
        return None
    draft.commit(merged.results, match.replaces)
    return merged


def sites_of(parts: Iterable[FusedOp[Any]]) -> tuple[Remark, ...]:
    return tuple(remark for part in parts for remark in part.site_remarks())
