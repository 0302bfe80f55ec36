"""Gives two rotations by the same tables, a query's and a key's, one launch."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from msgspec.structs import replace
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.fused.rope import Rope
from opgraft.ir.op import Op
from opgraft.passes.draft import Draft, Match, Veto, merge


def merge_rotations(module: ModuleOp, veto: Veto) -> None:
    """Only neighbours in the graph's order merge, so two merges never form a cycle."""
    positions: dict[object, int] = {op: position for position, op in enumerate(module.ops)}
    for first, second in pairwise([op for op in module.ops if isinstance(op, Rope)]):
        if first.parent and are_alike(first, second) and not _needs(second, first, positions):
            attrs = replace(first.attrs, tensors=first.attrs.tensors + second.attrs.tensors)
            operands = [first.operands[0], second.operands[0], *first.operands[1:]]
            with Draft() as draft:
                match = Match(Rope, attrs, operands, [first.result, second.result])
                merge(draft, match, [first, second], veto)


def are_alike(first: Rope, second: Rope) -> bool:
    return (
        len(first.results) == len(second.results) == 1
        and replace(first.attrs, tensors=()) == replace(second.attrs, tensors=())
        and all(map(_are_equal, first.operands[1:], second.operands[1:]))
    )


def _are_equal(first: SSAValue, second: SSAValue) -> bool:
    """Each match has made its own views of the tables."""
    if first is second:
        return True
    one, other = first.owner, second.owner
    if not isinstance(one, core.VIEWS) or not isinstance(other, core.VIEWS):
        return False
    alike = (one.name, one.attrs, one.type) == (other.name, other.attrs, other.type)
    return alike and _are_equal(one.input, other.input)


def _needs(later: Rope, earlier: Rope, positions: Mapping[object, int]) -> bool:
    pending, seen = list(later.operands), set()
    while pending:
        op = pending.pop().owner
        if op is earlier:
            return True
        if op not in seen and isinstance(op, Op) and positions.get(op, -1) > positions[earlier]:
            seen.add(op)
            pending += op.operands
    return False
