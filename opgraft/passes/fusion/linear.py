"""Merges what surrounds a linear layer into it: a norm before, steps after, siblings beside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, Linear, LinearAttrs
from opgraft.ir.fused.rms_norm import RmsNorm
from opgraft.ir.op import Op
from opgraft.ir.types import type_of, without_unit_dims
from opgraft.passes.draft import Draft, Match, Veto, merge
from opgraft.passes.epilogue import epilogue_of
from opgraft.passes.values import is_stored, look_through, only_user, producer

_MOST_SIBLINGS = 4
"""Each has its own copy of the kernel's code."""
_MOST_OPEN = 8
"""How many launches with room a layer is offered to. Without a bound, time would be quadratic."""


def merge_residual(norm: Op[Any], veto: Veto) -> None:
    """norm(linear(x) + r): the layer takes over the addition, which frees the norm to merge."""
    if not isinstance(norm, RmsNorm) or not norm.attrs.residual:
        return
    first, second, *others = norm.operands
    for summand, residual in ((first, second), (second, first)):
        linear = producer(summand, Linear)
        if not linear or len(linear.results) > 1 or not summand.has_one_use():
            continue
        with Draft() as draft:
            steps = (Step("add", norm.attrs.residual),)
            adding = draft.add(_with_steps(linear, steps, [residual], norm.results[1]))
            adding.remarks = linear.remarks
            if veto(adding):
                continue
            plain = replace(norm.attrs, residual=None)
            rest = draft.add(Match(RmsNorm, plain, [adding.result, *others], [norm.result]))
            rest.remarks = norm.remarks
            draft.commit([adding.result, rest.result], [norm.results[1], norm.result])
            return


def merge_epilogue(linear: Op[Any], veto: Veto) -> None:
    if isinstance(linear, Linear) and len(linear.results) == 1:
        with Draft() as draft:
            steps, operands, result = epilogue_of(linear.result, -1, draft.build)
            if steps:
                merge(draft, _with_steps(linear, steps, operands, result), [linear], veto)


def _with_steps(
    linear: Linear, steps: tuple[Step, ...], operands: list[SSAValue], result: SSAValue
) -> Match:
    (layer,) = linear.attrs.layers
    attrs = replace(linear.attrs, layers=(replace(layer, epilogue=layer.epilogue + steps),))
    return Match(Linear, attrs, [*linear.operands, *operands], [result])


def merge_siblings(ops: Iterable[Op[Any]], veto: Veto) -> None:
    """Layers that read one activation. All else is stored or shared, so none needs another."""
    groups: dict[object, list[Linear]] = defaultdict(list)
    for op in ops:
        if not isinstance(op, Linear) or op.attrs.norm:
            continue
        (_, x), *others = op.named_operands.items()
        computed = {name: value for name, value in others if not is_stored(value)}
        if computed.keys() <= {"token_scale"}:
            shared = (look_through(value, core.Reshape) for value in (x, *computed.values()))
            # A layer with one head, such as a rank's share of the keys, has more axes of size 1.
            groups[*shared, without_unit_dims(type_of(x).shape), type_of(x).shape[-1]].append(op)
    for group in groups.values():
        unfilled: list[Linear] = []
        for layer in group:
            for index, first in enumerate(unfilled):
                if merged := _merge_pair(first, layer, veto):
                    unfilled[index] = merged
                    break
            else:
                unfilled.append(layer)
            unfilled = [op for op in unfilled if len(op.attrs.layers) < _MOST_SIBLINGS]
            del unfilled[:-_MOST_OPEN]


def _merge_pair(first: Linear, other: Linear, veto: Veto) -> Linear | None:
    """The op for both, if they merge."""
    if type_of(first.operands[0]).shape != type_of(other.operands[0]).shape:
        # A stored addend with a row for each token has the shape of its own layer's result.
        if _has_rows(other) and _has_rows(first):
            return None
        first, other = (other, first) if _has_rows(other) else (first, other)
    if len(layers := first.attrs.layers + other.attrs.layers) > _MOST_SIBLINGS:
        return None
    operands = [*first.operands, *other.operands[1:]]
    match = Match(Linear, LinearAttrs(layers), operands, [*first.results, *other.results])
    with Draft() as draft:
        merged: Linear | None = merge(draft, match, [first, other], veto)
    return merged


def _has_rows(linear: Linear) -> bool:
    roles, (_, *others) = linear.operand_roles(linear.attrs), linear.named_operands.items()
    return any(roles[name] != "weight" and type_of(value).rank > 1 for name, value in others)


def merge_norm(norm: Op[Any], veto: Veto) -> None:
    """A norm that one launch alone reads is computed inside it, and never stored."""
    if not isinstance(norm, RmsNorm) or norm.attrs.residual:
        return
    normed: SSAValue = norm.result
    while reshape := only_user(normed, core.Reshape):
        normed = reshape.result
    reader, shape = normed.get_user_of_unique_use(), type_of(normed).shape
    if not isinstance(reader, Linear | GatedMlp):
        return
    if reader.operands[0] is not normed or reader.attrs.norm:
        return
    if shape[-1:] != norm.type.shape[-1:]:
        return  # Each head has its own norm, and the layer reads them all.
    with Draft() as draft:
        named = norm.named_operands
        shapes = {"x": shape, "weight": shape[-1:], "epsilon": ()}
        operands = [draft.build.reshape(value, shapes[name]) for name, value in named.items()]
        attrs = replace(reader.attrs, norm=norm.attrs)
        match = Match(type(reader), attrs, [*operands, *reader.operands[1:]], reader.results)
        merge(draft, match, [norm, reader], veto)
