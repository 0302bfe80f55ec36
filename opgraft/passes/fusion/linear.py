"""Merges the steps after a linear layer into it, and the layers beside it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import Linear, LinearAttrs
from opgraft.ir.fused.norm import Norm
from opgraft.ir.fused.routed_experts import RoutedExperts
from opgraft.ir.op import Op
from opgraft.ir.types import type_of, without_unit_dims
from opgraft.passes.draft import Draft, Match, Veto, merge
from opgraft.passes.epilogue import epilogue_of
from opgraft.passes.values import is_stored, look_through, only_user

_MOST_SIBLINGS = 4
"""Each has its own copy of the kernel's code."""
_MOST_OPEN = 8
"""How many launches with room a layer is offered to. Without a bound, time would be quadratic."""


def merge_epilogue(layer: Op[Any] | None, veto: Veto) -> None:
    while isinstance(layer, Linear | RoutedExperts) and len(layer.results) == 1:
        with Draft() as draft:
            steps, operands, result = epilogue_of(as_read(layer), -1, draft.build)
            match = with_steps(layer, steps, operands, result, draft.build)
            merged = merge(draft, match, [layer], veto) if steps else None
        # A shared expert may be added in one shape, and the residual in another.
        if not isinstance(layer := merged, RoutedExperts) or as_read(layer) is layer.result:
            break


def as_read(layer: Linear | RoutedExperts | Norm) -> SSAValue:
    """Its result. That of experts has one axis of tokens, which its reader may have split."""
    reshape = only_user(layer.result, core.Reshape) if isinstance(layer, RoutedExperts) else None
    while reshape and (later := only_user(reshape.result, core.Reshape)):
        reshape = later
    keeps_rows = reshape and reshape.type.shape[-1:] == layer.type.shape[-1:]
    return reshape.result if reshape and keeps_rows else layer.result


def with_steps(
    op: Linear | RoutedExperts | Norm,
    steps: tuple[Step, ...],
    operands: list[SSAValue],
    result: SSAValue,
    build: CoreBuilder,
) -> Match:
    if isinstance(op, RoutedExperts):
        rows = (build.reshape(v, op.type.shape) if type_of(v).rank > 1 else v for v in operands)
        longer = replace(op.attrs, epilogue=op.attrs.epilogue + steps)
        return Match(RoutedExperts, longer, [*op.operands, *rows], [result])
    if isinstance(op, Norm):
        finished = replace(op.attrs, epilogue=op.attrs.epilogue + steps)
        return Match(type(op), finished, [*op.operands, *operands], [result])
    (layer,) = op.attrs.layers
    attrs = replace(op.attrs, layers=(replace(layer, epilogue=layer.epilogue + steps),))
    return Match(Linear, attrs, [*op.operands, *operands], [result])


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
