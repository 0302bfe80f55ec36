"""Merges the rotation and the norms of a query and a key into the attention that reads them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.decode_attention import SWAPPED, DecodeAttention, DecodeAttentionAttrs
from opgraft.ir.fused.rms_norm import RmsNorm
from opgraft.ir.fused.rope import Rope
from opgraft.ir.op import Op
from opgraft.ir.types import type_of
from opgraft.passes.axes import layout_of, source_of
from opgraft.passes.draft import Draft, Match, Veto, merge
from opgraft.passes.fusion.rope import are_alike
from opgraft.passes.values import producer


class _Step(NamedTuple):
    """The op that makes a query or a key, and nothing else."""

    op: FusedOp[Any]
    swapped: bool
    """Whether its tokens come before its heads."""

    def heads_first(self, value: SSAValue, build: CoreBuilder) -> SSAValue:
        if not self.swapped:
            return value
        shape = type_of(value).shape
        return build.transpose(build.reshape(value, (1,) * (4 - len(shape)) + shape), SWAPPED)


def merge_rotation(attention: Op[Any], veto: Veto) -> None:
    if not isinstance(attention, DecodeAttention) or attention.attrs.rope:
        return
    if any(attention.attrs.norms.values()):
        return
    named = attention.named_operands
    query, key = _step(named["x"], Rope), _step(named["key"], Rope)
    if not query or not key or query.swapped != key.swapped:
        return
    assert isinstance(query.op, Rope) and isinstance(key.op, Rope)
    if are_alike(query.op, key.op):
        rope = replace(query.op.attrs, tensors=query.op.attrs.tensors + key.op.attrs.tensors)
        operands = {**query.op.named_operands, "key": key.op.operands[0]}
        with Draft() as draft:
            named |= {name: query.heads_first(v, draft.build) for name, v in operands.items()}
            attrs = replace(attention.attrs, rope=rope)
            _merge(draft, attention, attrs, named, [query.op, key.op], veto)


def merge_head_norms(attention: Op[Any], veto: Veto) -> None:
    if not isinstance(attention, DecodeAttention):
        return
    attrs, named, norms = attention.attrs, attention.named_operands, []
    with Draft() as draft:
        for operand, field in (("x", "query_norm"), ("key", "key_norm")):
            norm = None if attrs.norms[operand] else _step(named[operand], RmsNorm)
            if norm:
                attrs, own = replace(attrs, **{field: norm.op.attrs}), norm.op.named_operands
                own["x"] = norm.heads_first(own["x"], draft.build)
                named |= {ours: own[name] for name, ours in attrs.norm_names(operand).items()}
                norms.append(norm.op)
        if norms:
            _merge(draft, attention, attrs, named, norms, veto)


def _step(operand: SSAValue, kind: type[FusedOp[Any]]) -> _Step | None:
    source, layout = source_of(operand)
    op, shape = producer(source, kind), type_of(source).shape
    if not op or layout is None or len(op.results) > 1 or len(shape) != 4:
        return None
    while operand.has_one_use() and isinstance(operand.owner, core.VIEWS):
        operand = operand.owner.operands[0]
    if not operand.has_one_use():
        return None
    for order in ((0, 1, 2, 3), SWAPPED):
        if layout == layout_of(order, shape):
            return _Step(op, swapped=order == SWAPPED)
    return None


def _merge(
    draft: Draft,
    attention: DecodeAttention,
    attrs: DecodeAttentionAttrs,
    named: dict[str, SSAValue],
    parts: list[FusedOp[Any]],
    veto: Veto,
) -> None:
    operands = [named[name] for name in DecodeAttention.operand_names(attrs)]
    match = Match(DecodeAttention, attrs, operands, attention.results)
    # Tables that differ between heads, for one, do not fit the op.
    with suppress(VerifyException):
        merge(draft, match, [*parts, attention], veto)
