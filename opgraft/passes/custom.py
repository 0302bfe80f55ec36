"""Matches the patterns that users have registered. They come before ours.

A site is taken only if it would be scheduled, so that ours can still have the parts of any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.formula import Term
from opgraft.ir.fused import custom_ops
from opgraft.ir.fused.custom import CustomAttrs, CustomOp
from opgraft.ir.module import ops_of, restore_order
from opgraft.ir.op import Op, Remark
from opgraft.ir.types import Dim, type_of
from opgraft.passes.draft import Draft, Match, Veto
from opgraft.passes.matching import NearMiss, place_of, require_kernel_dtype
from opgraft.passes.unify import Binding, Unifier
from opgraft.passes.values import kernel_dtype, rounded_result

_MOST_BINDINGS = 24
"""The planner is asked about each order of a product's tensors, up to so many."""


class _Outcome(NamedTuple):
    remark: Remark
    ops: frozenset[Operation]


def match_custom(module: ModuleOp, veto: Veto) -> None:
    *_, output = ops_of(module)
    for kind in custom_ops():
        anchors = [op for op in ops_of(module) if isinstance(op, core.Computation)]
        # Last first, since a larger site may hold a smaller one.
        left = [_try(kind, op, veto) for op in reversed(anchors) if op.parent]
        # Another pattern may yet erase a site's own ops, but not this one.
        output.remarks = (*(output.remarks or ()), *_remarks_to_report(left)) or None
        restore_order(module)


def _try(kind: type[CustomOp], anchor: Op[Any], veto: Veto) -> _Outcome | None:
    """None if the site is taken, or is nothing like the pattern."""
    if isinstance(anchor, core.Cast):
        return None
    root, result, at = kind.definition.formula.root, rounded_result(anchor.result), place_of(anchor)
    unifier, refusals = Unifier(type_of(result).dtype), []
    bindings = unifier.bindings(root, anchor.result, Binding())
    for binding in list(itertools.islice(bindings, _MOST_BINDINGS)):
        try:
            match = _match(kind, binding, result)
        except NearMiss as miss:
            refusals.append(_Outcome(Remark(kind.pattern(), str(miss), at), binding.ops))
            continue
        with Draft() as draft:
            op = draft.add(match)
            op.remarks = (Remark(kind.pattern(), at=at, problem=op.describe()),)
            if not (reason := veto(op)):
                draft.commit(op.results, match.replaces)
                return None
            left = Remark(kind.pattern(), reason, at, op.describe())
            refusals.append(_Outcome(left, binding.ops))
    steps, matched = (_count_steps(terms) for terms in (root.walk(), unifier.closest.terms))
    if not refusals and matched >= max(2, steps / 2):
        return _Outcome(Remark(kind.pattern(), unifier.why_not, at), unifier.closest.ops)
    return next(iter(refusals), None)


def _count_steps(terms: Iterable[Term]) -> int:
    return len({term for term in terms if term.operands and term.kind != "transpose"})


def _match(kind: type[CustomOp], binding: Binding, result: SSAValue) -> Match:
    formula = kind.definition.formula
    operands = [binding.leaves[name] for name in formula.tensors]
    for value in (result, *operands):
        require_kernel_dtype(value)
    shapes = [type_of(operand).shape for operand in operands]

    def size(dim: Dim) -> int | tuple[int, int]:
        places = ((index, shape.index(dim)) for index, shape in enumerate(shapes) if dim in shape)
        if (found := dim if isinstance(dim, int) else next(places, None)) is None:
            raise NearMiss(f"none of its operands has the dynamic size {dim} of its result")
        return found

    planned = (tuple(dim if isinstance(dim, int) else None for dim in shape) for shape in shapes)
    work = (op for op in binding.ops if not isinstance(op, core.Transpose | core.Cast))
    attrs = CustomAttrs(
        kind.definition.digest,
        dict(zip(formula.tensors, planned, strict=True)),
        {name: binding.leaves[name] for name in formula.numbers},
        kernel_dtype(result),
        tuple(map(size, type_of(result).shape)),
        any(_is_read_outside(op.results[0], binding, result) for op in work),
    )
    return Match(kind, attrs, operands, [result])


def _is_read_outside(value: SSAValue, binding: Binding, result: SSAValue) -> bool:
    readers = (use.operation for use in value.uses if use.operation not in binding.ops)
    return value is not result and any(
        _is_read_outside(op.result, binding, result)
        if isinstance(op, core.Cast | core.Reshape)
        else not _leads_to(op, binding)
        for op in readers
    )


def _leads_to(op: Operation, binding: Binding) -> bool:
    """A matmul between two reshapes is covered as the second of them."""
    user = op.results[0].get_user_of_unique_use() if isinstance(op, core.Matmul) else None
    return isinstance(user, core.Reshape) and user in binding.ops


def _remarks_to_report(outcomes: list[_Outcome | None]) -> list[Remark]:
    """In the graph's order. Of near misses that overlap a site or each other, the best is kept."""
    known = [outcome for outcome in reversed(outcomes) if outcome]
    taken, kept = set[Operation](), set[_Outcome]()
    for outcome in sorted(known, key=lambda o: (not o.remark.problem, -len(o.ops))):
        is_own = taken.isdisjoint(outcome.ops) and all(op.parent for op in outcome.ops)
        if outcome.remark.problem or is_own:
            taken |= outcome.ops
            kept.add(outcome)
    return [outcome.remark for outcome in known if outcome in kept]
