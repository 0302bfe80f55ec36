"""Merges the RoPE and the norms of an attention's projections into it, or RoPEs into one."""

from __future__ import annotations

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
from opgraft.ir.fused.decode_attention import SWAPPED, OverCaches
from opgraft.ir.fused.norm import RmsNorm
from opgraft.ir.fused.rope import Rope
from opgraft.ir.op import Op
from opgraft.ir.types import type_of, without_unit_dims
from opgraft.passes.axes import layout_of, source_of
from opgraft.passes.draft import Draft, Match, Veto, merge
from opgraft.passes.values import look_through, needs, only_user, positions_of, producer

_NORMS = ("query_norm", "key_norm", "value_norm")


class _Step(NamedTuple):
    """The op that makes a query, a key or a value, and nothing else."""

    op: FusedOp[Any]
    swapped: bool
    """Whether its tokens come before its heads."""

    def heads_first(self, value: SSAValue, build: CoreBuilder) -> SSAValue:
        if not self.swapped:
            return value
        shape = type_of(value).shape
        return build.transpose(build.reshape(value, (1,) * (4 - len(shape)) + shape), SWAPPED)


def merge_rotation(attention: Op[Any], veto: Veto) -> None:
    if not isinstance(attention, OverCaches | CachedAttention) or attention.attrs.rope:
        return
    if isinstance(attention, CachedAttention) and attention.attrs.cache == "lengths":
        return
    named = attention.named_operands
    names = [name for name in ("x", "key") if name in named]
    steps = [step for name in names if (step := _step(named[name], Rope))]
    ropes: list[Any] = [step.op for step in steps]
    if len(steps) < len(names) or steps[0].swapped != steps[-1].swapped:
        return
    if _rotate_alike(ropes[0], ropes[-1]):
        rope = replace(ropes[0].attrs, tensors=tuple(op.attrs.tensors[0] for op in ropes))
        operands = {**ropes[0].named_operands, names[-1]: ropes[-1].operands[0]}
        with Draft() as draft:
            named |= {name: steps[0].heads_first(v, draft.build) for name, v in operands.items()}
            _merge(draft, attention, replace(attention.attrs, rope=rope), named, ropes, veto)


def merge_head_norms(attention: Op[Any], veto: Veto) -> None:
    if not isinstance(attention, OverCaches) or any(attention.attrs.projections.values()):
        return
    named, norms = attention.named_operands, []
    attrs = replace(attention.attrs, norms_span_heads=bool(_spanning_norm(named["x"])))
    with Draft() as draft:
        for name, field in zip(attrs.projections, _NORMS, strict=False):
            batch, heads, tokens, width = type_of(named[name]).shape
            if attrs.norms_span_heads and (spanning := _spanning_norm(named[name])):
                step = _Step(spanning, swapped=True)
                x = draft.build.reshape(spanning.operands[0], (batch, tokens, heads, width))
            elif not attrs.norms_span_heads and (own := _step(named[name], RmsNorm)):
                step, x = own, own.op.operands[0]
            else:
                continue
            operands = step.op.named_operands | {"x": step.heads_first(x, draft.build)}
            attrs, ours = (
                replace(attrs, **{field: step.op.attrs}),
                step.op.attrs.named(f"{name}_norm_", name),
            )
            named |= {ours[operand]: value for operand, value in operands.items()}
            norms.append(step.op)
        if norms:
            _merge(draft, attention, attrs, named, norms, veto)


def _spanning_norm(operand: SSAValue) -> RmsNorm | None:
    """One over the channels of all heads, which makes this projection and nothing else."""
    batch, heads, tokens, width = type_of(operand).shape
    if (turn := producer(operand, core.Transpose)) and turn.attrs.axes == SWAPPED:
        operand = turn.input if operand.has_one_use() else operand
    elif 1 not in (heads, tokens):
        return None
    while operand.has_one_use() and (reshape := producer(operand, core.Reshape)):
        operand = reshape.input
    norm = producer(operand, RmsNorm)
    if not norm or len(norm.results) > 1 or not operand.has_one_use():
        return None
    *rows, channels = norm.type.shape
    fits = without_unit_dims(tuple(rows)) == without_unit_dims((batch, tokens))
    return norm if fits and channels == int(heads) * int(width) else None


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
    positions = positions_of(module)
    for first, second in pairwise([op for op in module.ops if isinstance(op, Rope)]):
        is_pair = first.parent and _rotate_alike(first, second)
        if is_pair and not needs(second.operands, first, positions):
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
