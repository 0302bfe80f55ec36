"""Spots what is meant as a rotation though no formula fits it, so that the report can say so."""

from __future__ import annotations

from typing import Any

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Op
from opgraft.passes.values import producer, unshaped, users

_NEARBY = 8
_CUTS = ("slice", "split", "getitem")


def joins_two_mixtures(concat: Op[Any]) -> bool:
    """Whether it has two parts, which are sums of products of the same four factors."""
    factors = []
    for part in concat.operands:
        total = producer(unshaped(part), (core.Add, core.Sub))
        products = [producer(term, core.Mul) for term in (total.operands if total else ())]
        factors.append({factor for p in products if p for factor in p.operands})
    return len(factors) == 2 and len(factors[0]) == 4 and factors[0] == factors[1]


def is_unexplained_partner(concat: Op[Any]) -> bool:
    """Whether it is like `rotate_half`, and feeds a product that no match or remark has taken."""
    parts = [unshaped(part) for part in concat.operands]
    negated = {isinstance(part.owner, core.Neg) for part in parts}
    if len(negated) < 2 or len(set(map(_whole_of, parts))) > 1:
        return False
    terms = _readers({concat}, up_to=(core.Add, core.Sub))
    # A remark past the next product is about another rotation.
    joins = _readers({op for op in terms if isinstance(op, core.Add | core.Sub)}, up_to=(core.Mul,))
    is_told = any(r.pattern == "rope" for op in terms | joins for r in op.remarks or ())
    return not is_told and any(isinstance(op, core.Mul) for op in terms)


def _readers(level: set[Op[Any]], up_to: tuple[type, ...]) -> set[Op[Any]]:
    """The unfused ops shortly after them."""
    found = set[Op[Any]]()
    for _ in range(_NEARBY):
        level = {reader for op in level for value in op.results for reader in users(value, Op)}
        found |= (level := {op for op in level if not isinstance(op, FusedOp)})
        level = {op for op in level if not isinstance(op, up_to)}
    return found


def _whole_of(part: SSAValue) -> SSAValue:
    """A slice along a dynamic axis may be opaque."""
    while op := producer(part, (*core.VIEWS, core.Neg, core.Cast)):
        part = op.operands[0]
    opaque = producer(part, core.Opaque)
    is_slice = opaque and opaque.operands and opaque.attrs.op.lower().startswith(_CUTS)
    return _whole_of(opaque.operands[0]) if opaque and is_slice else part
