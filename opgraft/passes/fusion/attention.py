"""Merges the RoPE and the norms of a query and a key into their attention, or into one RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec.structs import replace
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.cached_attention import CachedAttention
from opgraft.ir.fused.decode_attention import SWAPPED, DecodeAttention
from opgraft.ir.fused.rms_norm import RmsNorm
from opgraft.ir.fused.rope import Rope
from opgraft.ir.op import Op
from opgraft.ir.types import type_of
from opgraft.passes.axes import layout_of, source_of
from opgraft.passes.draft import Draft, Match, Veto, merge
from opgraft.passes.values import look_through, only_user, producer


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
    if not isinstance(attention, DecodeAttention | CachedAttention) or attention.attrs.rope:
        return
    if isinstance(attention, DecodeAttention) and any(attention.attrs.norms.values()):
        return
    if isinstance(attention, CachedAttention) and attention.attrs.cache == "lengths":
        return
    named = attention.named_operands
    query, key = _step(named["x"], Rope), _step(named["key"], Rope)
    if not query or not key or query.swapped != key.swapped:
        return
    assert isinstance(query.op, Rope) and isinstance(key.op, Rope)
    if _rotate_alike(query.op, key.op):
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


def merge_transposes(attention: Op[Any], veto: Veto) -> None:
    """Takes the projections as their layers give them. A node would copy each to turn it."""
    if not isinstance(attention, CachedAttention) or attention.attrs.cache == "lengths":
        return
    attrs, named, (out, *caches) = attention.attrs, attention.named_operands, attention.results
    with Draft() as draft:
        for name in ("x", "key", "value"):
            source, axes = named[name], [*range(4)]
            batch, heads, tokens, width = type_of(source).shape
            while turn := producer(source, core.Transpose):
                source, axes = turn.input, [turn.attrs.axes[axis] for axis in axes]
            if (*axes,) == SWAPPED or (tokens == 1 and source is named[name]):
                flat = batch, tokens, int(heads) * int(width)
                named[name] = draft.build.reshape(look_through(source, core.Reshape), flat)
        result: SSAValue = out
        if (turn := only_user(result, core.Transpose)) and turn.attrs.axes == SWAPPED:
            attrs, result = replace(attrs, out="tokens"), turn.result
            joined = *turn.type.shape[:2], attrs.heads * attrs.value_width
            if (reshape := only_user(result, core.Reshape)) and reshape.type.shape == joined:
                attrs, result = replace(attrs, out="flat"), reshape.result
        merge(
            draft,
            Match(CachedAttention, attrs, [*named.values()], [result, *caches]),
            [attention],
            veto,
        )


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
    attention: FusedOp[Any],
    attrs: Any,
    named: dict[str, SSAValue],
    parts: list[FusedOp[Any]],
    veto: Veto,
) -> None:
    operands = [named[name] for name in attention.operand_names(attrs)]
    match = Match(type(attention), attrs, operands, attention.results)
    # A cos/sin cache that differs between heads, for one, does not fit the op.
    with suppress(VerifyException):
        merge(draft, match, [*parts, attention], veto)


def merge_rotations(module: ModuleOp, veto: Veto) -> None:
    """Gives a query's and a key's rotation by the same cos/sin cache one launch.

    Only neighbours in the graph's order merge, so two merges never form a cycle.
    """
    positions: dict[object, int] = {op: position for position, op in enumerate(module.ops)}
    for first, second in pairwise([op for op in module.ops if isinstance(op, Rope)]):
        if first.parent and _rotate_alike(first, second) and not _needs(second, first, positions):
            attrs = replace(first.attrs, tensors=first.attrs.tensors + second.attrs.tensors)
            operands = [first.operands[0], second.operands[0], *first.operands[1:]]
            with Draft() as draft:
                match = Match(Rope, attrs, operands, [first.result, second.result])
                merge(draft, match, [first, second], veto)


def _rotate_alike(first: Rope, second: Rope) -> bool:
    return (
        len(first.results) == len(second.results) == 1
        and replace(first.attrs, tensors=()) == replace(second.attrs, tensors=())
        and all(map(_are_equal, first.operands[1:], second.operands[1:]))
    )


def _are_equal(first: SSAValue, second: SSAValue) -> bool:
    """Each match has made its own views of the cos/sin cache."""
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
