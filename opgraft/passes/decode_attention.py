"""Matches an attention over caches of a fixed size, into which its own tokens were just written.

Or it only reads them: they are inputs, or another attention has written them. It is one op of the
host, or two matmuls with a softmax between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.decode_attention import (
    SWAPPED,
    CrossAttention,
    CrossAttentionAttrs,
    DecodeAttention,
    DecodeAttentionAttrs,
)
from opgraft.ir.fused.linear import Linear
from opgraft.ir.op import Op
from opgraft.ir.types import TensorType, type_of
from opgraft.passes.axes import source_of
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.scores import (
    copies_of_heads,
    is_like_a_softmax,
    is_plain_product,
    mask_of,
    scores_of,
    with_last_column,
)
from opgraft.passes.values import (
    is_stored,
    kernel_dtype,
    look_through,
    producer,
    readers_of,
)

_CHANNELS = 3
_VIEWS = ("slice", "select", "repeat")
_WRITES = ("index_put", "scatter", "select_scatter", "slice_scatter")
"""Host ops that the IR does not know. They only ever explain why a site is left."""


GROWING_CACHE = "its cache grows by concatenation. Use one of a fixed size: `StaticCache`"
_LATENTS = (
    "its cache holds latents, from which a layer makes all keys and values again in each step. "
    "The cache's write and the attention are left as they are"
)


class _Cache(NamedTuple):
    value: SSAValue
    axis: int
    """That of its tokens."""
    copies: int
    """How often the attention's operand repeats each of its heads."""

    @property
    def put(self) -> core.Put | None:
        return producer(self.value, core.Put)


@dataclass(frozen=True)
class MatchDecodeAttention(MatchPass):
    name = "match-decode-attention"
    pattern = "decode_attention"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if isinstance(anchor, core.Attention | core.Matmul) and _reads_latents(anchor):
            raise NearMiss(_LATENTS)
        bias: SSAValue | None
        sinks = None
        if isinstance(anchor, core.Attention):
            query, read_keys, read_values, bias, *_ = (*anchor.operands, None)
            if not (values := _cache(read_values)):
                _explain_other_cache(read_values)
                return None
            keys, softmax = _keys(read_keys), anchor.attrs
        elif isinstance(anchor, core.Matmul) and is_plain_product(anchor):
            values, is_weighed = _cache(anchor.rhs), is_like_a_softmax(with_last_column(anchor.lhs))
            if not values and is_weighed:
                _explain_other_cache(anchor.rhs)
            if not values or not (is_weighed or _is_written(values.value)):
                return None
            scores = scores_of(anchor.lhs, build)
            keys = _keys(scores.products.rhs, transposed=True)
            query, bias = _by_heads(scores.products.lhs, keys, scores.biased, build), scores.bias
            if scores.biased and scores.biased.shape[:-1] != type_of(query).shape[:-1]:
                raise NearMiss("its mask is not added to [batch, heads, tokens, cache]")
            sinks = scores.sinks and _one_for_each_head(scores.sinks, query, build)
            softmax = core.Softmax(scores.scale, cap=scores.cap, has_sinks=sinks is not None)
        else:
            return None

        require_kernel_dtype(anchor.result)
        mask, filling = mask_of(bias) if bias else (None, None)
        others = [*filter(None, (mask, sinks))]
        named: dict[str, Any] = {"masked": mask is not None, "fill": filling}
        named |= {"dtype": kernel_dtype(anchor.result), "softmax": softmax}
        if keys.put or values.put:
            return _writing(anchor, query, others, (keys, values), named, build)
        # Read-only caches may each lie in their own way. Views give both one order.
        caches = (
            c.value if c.axis == 2 else build.transpose(c.value, SWAPPED) for c in (keys, values)
        )
        operands = [query, *others, *caches]
        return Match(CrossAttention, CrossAttentionAttrs(**named), operands, [anchor.result])


def _writing(
    anchor: Op[Any],
    query: SSAValue,
    others: list[SSAValue],
    caches: tuple[_Cache, _Cache],
    named: dict[str, Any],
    build: CoreBuilder,
) -> Match:
    puts = [cache.put for cache in caches if cache.put]
    if len({(put.attrs, put.operands[1]) for put in puts}) > 1 or len(puts) < 2:
        raise NearMiss("its keys and its values are not written at the same positions")
    if puts[0] is puts[1]:
        raise NearMiss("its keys and its values are one cache")
    place, rows = puts[0].attrs, [put.operands[2] for put in puts]
    named |= {"consecutive": place.consecutive, "by_row": place.by_row, "wraps": place.wraps}
    attrs = DecodeAttentionAttrs(**named, tokens_first=place.axis == 1)
    operands = [
        query,
        *(build.transpose(row, SWAPPED) if attrs.tokens_first else row for row in rows),
        puts[0].operands[1],
        *others,
        *(put.operands[0] for put in puts),
    ]
    if not readers_of(puts, up_to=anchor).isdisjoint(value.owner for value in operands):
        raise NearMiss("one of its operands is computed from a cache that it has written")
    return Match(DecodeAttention, attrs, operands, [anchor.result, *(p.result for p in puts)])


def _reads_latents(op: core.Attention | core.Matmul) -> bool:
    """Whether its values are a layer's results for all of a cache, as DeepSeek's are."""
    values = op.operands[2] if isinstance(op, core.Attention) else op.rhs
    layer = producer(look_through(values, (*core.VIEWS, core.Cast)), Linear)
    return bool(layer and producer(look_through(layer.operands[0], core.VIEWS), core.Put))


def _cache(operand: SSAValue, transposed: bool = False) -> _Cache | None:
    source = source_of(operand)[0]
    op = source.owner
    if type_of(source).rank != 4 or not (isinstance(op, core.Input) or _is_written(source)):
        return None
    for axis in [op.attrs.axis] if isinstance(op, core.Put) else [2, 1]:
        if axis in (1, 2) and (copies := copies_of_heads(operand, axis, transposed)):
            return _Cache(source, axis, copies)
    return None


def _is_written(cache: SSAValue) -> bool:
    op = cache.owner
    return isinstance(op, core.Put) or (isinstance(op, DecodeAttention) and cache is not op.result)


def _keys(operand: SSAValue, transposed: bool = False) -> _Cache:
    if not (keys := _cache(operand, transposed)):
        _explain_other_cache(operand)
        raise NearMiss("its values are a cache, and its keys are not read from one as they stand")
    return keys


def _explain_other_cache(values: SSAValue) -> None:
    """Raises `NearMiss` for a cache that does not fit. An attention with none is no site."""
    source, is_cast = values, False
    while view := producer(source, (*core.VIEWS, core.Cast)) or _opaque(source, _VIEWS):
        source, is_cast = view.operands[0], is_cast or isinstance(view, core.Cast)
    op = source.owner
    if isinstance(op, core.Concat) and is_stored(op.operands[0]):
        raise NearMiss(GROWING_CACHE)
    if isinstance(op, core.Scatter) or _opaque(source, _WRITES):
        raise NearMiss("its cache is not a tensor of its own, written at one tensor of positions")
    if (padding := _opaque(source, ["constant_pad_nd"])) and _cache(padding.operands[0]):
        raise NearMiss("its cache is padded first, as torch does for an odd width of head on a GPU")
    is_input = isinstance(op, core.Input) and type_of(source).rank == 4
    if (_is_written(source) or is_input) and is_cast:
        raise NearMiss("it reads its cache in another type than that is stored in")
    if _is_written(source) or is_input:
        raise NearMiss("it does not read its cache whole, with neighbouring heads sharing theirs")


def _opaque(value: SSAValue, kinds: Sequence[str]) -> core.Opaque | None:
    op = producer(value, core.Opaque)
    return op if op and op.attrs.op.partition(".")[0] in kinds else None


def _one_for_each_head(sinks: SSAValue, query: SSAValue, build: CoreBuilder) -> SSAValue:
    source, shape = look_through(sinks, (core.Broadcast, core.Cast)), type_of(query).shape
    by_head = type_of(source).shape in ((1, shape[1], 1, 1), (shape[1], 1, 1))
    casts = {type_of(value).dtype for value in (sinks, source)}
    if not by_head or type_of(sinks).shape != (*shape[:-1], 1):
        raise NearMiss("its softmax has a last column that is not one sink for each head")
    source = build.reshape(look_through(source, core.Reshape), shape[1:2])
    return (
        source
        if casts <= {type_of(source).dtype, "fp32"}
        else build.cast(source, type_of(sinks).dtype)
    )


def _by_heads(
    query: SSAValue, keys: _Cache, biased: TensorType | None, build: CoreBuilder
) -> SSAValue:
    """The heads that share their keys may have come as more rows of one matrix."""
    rows, shape = type_of(query).shape[-2], type_of(keys.value).shape
    batch, groups, width = (shape[index] for index in (0, 3 - keys.axis, _CHANNELS))
    tokens = biased.shape[-2] if biased else rows
    if keys.put:
        tokens = type_of(keys.put.operands[2]).shape[keys.axis]
    stacked = 1 if rows == tokens else None
    if isinstance(rows, int) and isinstance(tokens, int) and tokens and not rows % tokens:
        stacked = rows // tokens
    if not isinstance(groups, int) or not stacked:
        raise NearMiss("it does not have a fixed number of queries for each token that it writes")
    heads = groups * keys.copies * stacked
    return build.reshape(look_through(query, core.Reshape), (batch, heads, tokens, width))
