"""Merges a norm with the steps after it, and into the layers that read it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue, Use

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import GatedMlp, Linear, LinearAttrs, Router
from opgraft.ir.fused.norm import Norm
from opgraft.ir.fused.routed_experts import RoutedExperts
from opgraft.ir.module import ops_of
from opgraft.ir.op import Op
from opgraft.ir.types import type_of
from opgraft.passes.draft import Draft, Match, Veto, sites_of
from opgraft.passes.epilogue import epilogue_of
from opgraft.passes.fusion.linear import as_read, with_steps
from opgraft.passes.values import Positions, look_through, needs, positions_of


def merge_residual(norm: Op[Any], veto: Veto) -> None:
    """norm(layer(x) + r): the layer takes over the addition, which frees the norm to merge.

    So does another norm, in a model that has them after its layers too.
    """
    if not isinstance(norm, Norm) or not norm.attrs.residual:
        return
    first, second, *others = norm.operands
    for summand, residual in ((first, second), (second, first)):
        source = look_through(summand, core.Reshape).owner
        if not isinstance(source, Linear | RoutedExperts | Norm) or len(source.results) > 1:
            continue
        if as_read(source) is not summand or not summand.has_one_use():
            continue
        with Draft() as draft:
            steps = (Step("add", norm.attrs.residual),)
            adding = draft.add(with_steps(source, steps, [residual], norm.results[1], draft.build))
            adding.remarks = source.remarks
            if veto(adding, for_now=isinstance(source, Norm)):
                continue
            plain = replace(norm.attrs, residual=None)
            total = draft.build.reshape(adding.result, type_of(summand).shape)
            rest = draft.add(Match(type(norm), plain, [total, *others], [norm.result]))
            rest.remarks = norm.remarks
            draft.commit([adding.result, rest.result], [norm.results[1], norm.result])
            return


def merge_steps(norm: Op[Any], veto: Veto) -> None:
    if not isinstance(norm, Norm) or norm.attrs.residual:
        return
    with Draft() as draft:
        steps, operands, result = epilogue_of(norm.result, -1, draft.build, of_a_norm=True)
        if steps:
            merged = draft.add(with_steps(norm, steps, operands, result, draft.build))
            merged.remarks = norm.remarks
            if not veto(merged, for_now=True):
                draft.commit(merged.results, [result])


def merge_norms(module: ModuleOp, veto: Veto) -> None:
    """The last first, since of two in a row that is the nearer to their layer."""
    positions = positions_of(module)
    for op in ops_of(module)[::-1]:
        if op.parent and isinstance(op, Norm) and not op.attrs.residual:
            _merge_norm(op, positions, veto)


def _merge_norm(norm: Norm, positions: Positions, veto: Veto) -> None:
    """A norm that one launch alone reads is computed inside it, and never stored.

    So is that of a mixture of experts, in each of its router, its experts and its shared expert.
    Any other is stored by the launch of a layer that reads it.
    """
    uses = [*_uses_of_any_shape(norm.result)]
    readers: list[Any] = [use.operation for use in uses if _reads_rows(use, norm)]
    is_mixture = any(isinstance(reader, RoutedExperts) for reader in readers)
    is_lone = len(readers) == 1 and not isinstance(readers[0], Router)
    has_room = len(readers) == len(uses) and not any(reader.attrs.norm for reader in readers)
    if has_room and (is_mixture or is_lone):
        _merge(norm, readers, "norm", veto)
        return
    layers = (reader for reader in readers if isinstance(reader, Linear | GatedMlp))
    for layer in sorted(layers, key=_output_count):
        if not needs(layer.operands[1:], norm, positions):
            _merge(norm, [layer], "shared_norm", veto)
            return


def _uses_of_any_shape(value: SSAValue) -> Iterator[Use]:
    for use in value.uses:
        is_reshape = isinstance(use.operation, core.Reshape)
        yield from _uses_of_any_shape(use.operation.results[0]) if is_reshape else [use]


def _reads_rows(use: Use, norm: Norm) -> bool:
    """Not where each head has its own norm, and the layer reads them all."""
    reader = use.operation
    if use.index or not isinstance(reader, Linear | GatedMlp | RoutedExperts | Router):
        return False
    is_free = isinstance(reader, RoutedExperts) or not reader.attrs.shared_norm
    return is_free and type_of(reader.operands[0]).shape[-1:] == norm.type.shape[-1:]


def _output_count(reader: FusedOp[Any]) -> int:
    """Each tile computes the norm again, so the smallest reader takes it."""
    types = {name: type_of(value) for name, value in reader.named_operands.items()}
    widths = (weight.out_features for weight in reader.attrs.weights(types))
    return sum(width for width in widths if isinstance(width, int))


def _merge(norm: Norm, readers: list[Any], field: str, veto: Veto) -> None:
    with Draft() as draft:
        matches = [_with_norm(reader, norm, field, draft.build) for reader in readers]
        merged = [*map(draft.add, matches)]
        for op, reader in zip(merged, readers, strict=True):
            op.remarks = sites_of([norm, reader] if op is merged[0] else [reader])
        if not any(map(veto, merged)):
            results = [value for op in merged for value in op.results]
            draft.commit(results, [value for match in matches for value in match.replaces])


def _with_norm(reader: FusedOp[Any], norm: Norm, field: str, build: CoreBuilder) -> Match:
    shape = type_of(reader.operands[0]).shape

    def shaped(name: str, value: SSAValue) -> SSAValue:
        if name in ("weight", "epsilon"):
            return build.reshape(value, shape[-1:] if name == "weight" else ())
        return build.reshape(value, shape) if type_of(value).shape == norm.type.shape else value

    operands = [shaped(name, value) for name, value in norm.named_operands.items()]
    kind, attrs = type(reader), replace(reader.attrs, **{field: norm.attrs})
    if isinstance(reader, Router):  # Its own kernels take no norm.
        kind, attrs = Linear, LinearAttrs(attrs.layers, attrs.norm)
    stored = [norm.result] * (field == "shared_norm")
    return Match(kind, attrs, [*operands, *reader.operands[1:]], [*reader.results, *stored])
