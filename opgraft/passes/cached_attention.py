"""Matches an attention over caches that it returns, with its own tokens added or written in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.cached_attention import CachedAttention, CachedAttentionAttrs
from opgraft.ir.op import Op
from opgraft.ir.types import type_of
from opgraft.passes.axes import source_of
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.scores import (
    copies_of_heads,
    is_like_a_softmax,
    is_plain_product,
    mask_of,
    scores_of,
    unscaled,
)
from opgraft.passes.values import kernel_dtype, look_through, producer, readers_of

_TOKENS = 2
_VIEWS = ("Reshape", "Expand")
_Write = core.Concat | core.Put


@dataclass(frozen=True)
class MatchCachedAttention(MatchPass):
    name = "match-cached-attention"
    pattern = "decode_attention"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if isinstance(anchor, CachedAttention) and not anchor.remarks:  # It was one host node.
            return Match(CachedAttention, anchor.attrs, anchor.operands, anchor.results)
        named: dict[str, SSAValue] = {}
        if isinstance(anchor, core.Attention) and _write(anchor.operands[2]):
            (query, keys, values, *rest), softmax = anchor.operands, anchor.attrs
            named = {"lengths": rest.pop()} if softmax.has_lengths else {}
            bias, is_turned = next(iter(rest), None), False
        elif isinstance(anchor, core.Matmul) and _write(anchor.rhs) and is_plain_product(anchor):
            weights, guard = _unguarded(anchor.lhs)
            if not is_like_a_softmax(weights):
                return None
            scores, values, is_turned = scores_of(weights, build), anchor.rhs, True
            (query, first), (keys, second) = map(unscaled, scores.products.operands)
            softmax, bias = (
                core.Softmax(scores.scale * first * second, nan_is_zero=guard),
                scores.bias,
            )
        elif isinstance(anchor, core.Matmul) and _is_behind_unknown_sizes(anchor):
            raise NearMiss("its cache is reshaped by the sizes of other inputs, which could differ")
        else:
            return None

        require_kernel_dtype(anchor.result)
        writes, groups = _writes(keys, values, is_turned, heads := type_of(query).shape[1:2])
        first_write, (_, _, _, width), value_width = (
            writes[0],
            type_of(query).shape,
            anchor.type.shape[-1],
        )
        if not (isinstance(width, int) and isinstance(value_width, int) and width and value_width):
            raise NearMiss("the size of its heads is not known in advance")
        for name, write in zip(("key", "value"), writes, strict=True):
            named |= {f"{name}s": write.operands[0], name: write.operands[-1]}
        cache: Literal["scatter", "concat"] = (
            "scatter" if isinstance(first_write, core.Put) else "concat"
        )
        attrs = CachedAttentionAttrs(
            kernel_dtype(anchor.result), int(heads[0]), groups, width, value_width, softmax, cache
        )
        if bias:
            mask, fill = mask_of(bias)
            prefix = producer(mask, core.Prefix)
            named["mask"] = prefix.input if prefix else mask
            attrs = replace(
                attrs, fill=fill, mask="prefix" if prefix else "broadcast" if is_turned else "exact"
            )
        named |= {"x": query, "starts": first_write.operands[1]}
        operands = [named[name] for name in CachedAttention.operand_names(attrs)]
        if not readers_of(writes, up_to=anchor).isdisjoint(value.owner for value in operands):
            raise NearMiss("one of its operands is computed from a cache that it has written")
        return Match(CachedAttention, attrs, operands, [anchor.result, *(w.result for w in writes)])


def _unguarded(weights: SSAValue) -> tuple[SSAValue, bool]:
    """And whether they had a guard against NaN."""
    guard = producer(look_through(weights, core.Cast), core.NanToZero)
    return guard.input if guard else weights, bool(guard)


def _is_behind_unknown_sizes(product: core.Matmul) -> bool:
    """Whether it weighs a cache through views that the importer could not prove to be such."""
    values = product.rhs
    while (view := producer(source_of(values)[0], core.Opaque)) and view.attrs.op in _VIEWS:
        values = view.operands[0]
    is_hidden = values is not product.rhs and _write(values) is not None
    return is_hidden and is_like_a_softmax(_unguarded(product.lhs)[0])


def _write(operand: SSAValue) -> _Write | None:
    """An attention with none is no site."""
    source = source_of(operand)[0].owner
    is_joined = isinstance(source, core.Concat) and source.attrs.axis != source.type.rank - 1
    return source if is_joined or isinstance(source, core.Put) else None  # type: ignore[return-value]


def _writes(
    keys: SSAValue, values: SSAValue, is_turned: bool, heads: Any
) -> tuple[list[_Write], int]:
    """Those of the two caches, and how many heads each has."""
    writes = [write for write in map(_write, (keys, values)) if write]
    if len({*writes}) < 2 or len({(type(w), w.attrs, *w.operands[1:-1]) for w in writes}) > 1:
        raise NearMiss("its keys and its values are not two caches that are written alike")
    is_pair = len(writes[0].operands) == 2 or isinstance(writes[0], core.Put)
    if (
        not is_pair
        or {(w.type.rank, w.attrs.axis) for w in writes} != {(4, _TOKENS)}
        or type_of(keys).rank != 4
    ):
        raise NearMiss("its caches are not [batch, heads, tokens, channels], with one write each")
    copies = {copies_of_heads(keys, _TOKENS, is_turned), copies_of_heads(values, _TOKENS, False)}
    groups = {type_of(write.operands[-1]).shape[1] for write in writes}
    count, each = groups.pop(), copies.pop()
    is_shared = isinstance(count, int) and count and each and isinstance(heads[0], int)
    if groups or copies or not is_shared or heads[0] % (int(count) * (each or 1)):
        raise NearMiss("it does not read its cache whole, with neighbouring heads sharing theirs")
    return writes, int(count)
