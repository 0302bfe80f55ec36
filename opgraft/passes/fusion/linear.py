"""Merges what surrounds a linear layer into it: a norm before, steps after, siblings beside."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace
from xdsl.ir import SSAValue, Use

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, Linear, LinearAttrs, Router
from opgraft.ir.fused.rms_norm import RmsNorm
from opgraft.ir.fused.routed_experts import RoutedExperts
from opgraft.ir.op import Op
from opgraft.ir.types import type_of, without_unit_dims
from opgraft.passes.draft import Draft, Match, Veto, merge, sites_of
from opgraft.passes.epilogue import epilogue_of
from opgraft.passes.values import is_stored, look_through, only_user

_MOST_SIBLINGS = 4
"""Each has its own copy of the kernel's code."""
_MOST_OPEN = 8
"""How many launches with room a layer is offered to. Without a bound, time would be quadratic."""


def merge_residual(norm: Op[Any], veto: Veto) -> None:
    """norm(layer(x) + r): the layer takes over the addition, which frees the norm to merge."""
    if not isinstance(norm, RmsNorm) or not norm.attrs.residual:
        return
    first, second, *others = norm.operands
    for summand, residual in ((first, second), (second, first)):
        layer = look_through(summand, core.Reshape).owner
        if not isinstance(layer, Linear | RoutedExperts) or len(layer.results) > 1:
            continue
        if _as_read(layer) is not summand or not summand.has_one_use():
            continue
        with Draft() as draft:
            steps = (Step("add", norm.attrs.residual),)
            adding = draft.add(_with_steps(layer, steps, [residual], norm.results[1], draft.build))
            adding.remarks = layer.remarks
            if veto(adding):
                continue
            plain = replace(norm.attrs, residual=None)
            total = draft.build.reshape(adding.result, type_of(summand).shape)
            rest = draft.add(Match(RmsNorm, plain, [total, *others], [norm.result]))
            rest.remarks = norm.remarks
            draft.commit([adding.result, rest.result], [norm.results[1], norm.result])
            return


def merge_epilogue(layer: Op[Any] | None, veto: Veto) -> None:
    while isinstance(layer, Linear | RoutedExperts) and len(layer.results) == 1:
        with Draft() as draft:
            steps, operands, result = epilogue_of(_as_read(layer), -1, draft.build)
            match = _with_steps(layer, steps, operands, result, draft.build)
            merged = merge(draft, match, [layer], veto) if steps else None
        # A shared expert may be added in one shape, and the residual in another.
        if not isinstance(layer := merged, RoutedExperts) or _as_read(layer) is layer.result:
            break


def _as_read(layer: Linear | RoutedExperts) -> SSAValue:
    """Its result. That of experts has one axis of tokens, which its reader may have split."""
    reshape = only_user(layer.result, core.Reshape) if isinstance(layer, RoutedExperts) else None
    while reshape and (later := only_user(reshape.result, core.Reshape)):
        reshape = later
    keeps_rows = reshape and reshape.type.shape[-1:] == layer.type.shape[-1:]
    return reshape.result if reshape and keeps_rows else layer.result


def _with_steps(
    op: Linear | RoutedExperts,
    steps: tuple[Step, ...],
    operands: list[SSAValue],
    result: SSAValue,
    build: CoreBuilder,
) -> Match:
    if isinstance(op, RoutedExperts):
        rows = (build.reshape(v, op.type.shape) if type_of(v).rank > 1 else v for v in operands)
        longer = replace(op.attrs, epilogue=op.attrs.epilogue + steps)
        return Match(RoutedExperts, longer, [*op.operands, *rows], [result])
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


def merge_norm(norm: Op[Any], veto: Veto) -> None:
    """A norm that one launch alone reads is computed inside it, and never stored.

    So is that of a mixture of experts, in each of its router, its experts and its shared expert.
    """
    if not isinstance(norm, RmsNorm) or norm.attrs.residual:
        return
    uses = [*_uses_of_any_shape(norm.result)]
    readers: list[Any] = [use.operation for use in uses]
    is_mixture = any(isinstance(reader, RoutedExperts) for reader in readers)
    kinds = Linear | GatedMlp | RoutedExperts | Router if is_mixture else Linear | GatedMlp
    if not (is_mixture or len(readers) == 1) or any(use.index for use in uses):
        return
    if not all(isinstance(reader, kinds) and not reader.attrs.norm for reader in readers):
        return
    if any(type_of(reader.operands[0]).shape[-1:] != norm.type.shape[-1:] for reader in readers):
        return  # Each head has its own norm, and the layer reads them all.
    with Draft() as draft:
        merged = [draft.add(_with_norm(reader, norm, draft.build)) for reader in readers]
        for op, reader in zip(merged, readers, strict=True):
            op.remarks = sites_of([norm, reader] if op is merged[0] else [reader])
        if not any(map(veto, merged)):
            results = [[value for op in ops for value in op.results] for ops in (merged, readers)]
            draft.commit(*results)


def _uses_of_any_shape(value: SSAValue) -> Iterator[Use]:
    for use in value.uses:
        is_reshape = isinstance(use.operation, core.Reshape)
        yield from _uses_of_any_shape(use.operation.results[0]) if is_reshape else [use]


def _with_norm(reader: FusedOp[Any], norm: RmsNorm, build: CoreBuilder) -> Match:
    shape = type_of(reader.operands[0]).shape
    shapes = {"x": shape, "weight": shape[-1:], "epsilon": ()}
    operands = [build.reshape(value, shapes[name]) for name, value in norm.named_operands.items()]
    kind, attrs = type(reader), replace(reader.attrs, norm=norm.attrs)
    if isinstance(reader, Router):  # Its own kernels take no norm.
        kind, attrs = Linear, LinearAttrs(attrs.layers, attrs.norm)
    return Match(kind, attrs, [*operands, *reader.operands[1:]], reader.results)
