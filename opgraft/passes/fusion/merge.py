"""What all merges share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Remark
from opgraft.passes.draft import Draft, Match

Veto = Callable[[FusedOp[Any]], str | None]
"""Why a merged op would not be scheduled. None if it would."""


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
