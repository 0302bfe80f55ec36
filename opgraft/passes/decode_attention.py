"""Matches an attention over caches of a fixed size, into which its own tokens were just written.

It is one op of the host, or two matmuls with a softmax between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused.decode_attention import (
    ABSORBING,
    SWAPPED,
    DecodeAttention,
    DecodeAttentionAttrs,
)
from opgraft.ir.op import Op
from opgraft.ir.types import TensorType, static_size, type_of
from opgraft.passes.axes import layout_of, parts_of, source_of
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import (
    constant_of,
    either_order,
    is_stored,
    kernel_dtype,
    look_through,
    producer,
    unwidened,
)

_CHANNELS = 3
_VIEWS = ("slice", "select", "repeat")
_WRITES = ("index_put", "scatter", "select_scatter", "slice_scatter")
"""Host ops that the IR does not know. They only ever explain why a site is left."""
_OTHER_SCORES = "its scores are not `constant * query @ keys + mask`, with one mask and no cap"
_NO_SOFTMAX = (
    "its weights are not a plain softmax over the cache. It may have sinks, or come from "
    "torch's math backend"
)
_CONVERSIONS = (core.Reshape, core.Cast)


class _Cache(NamedTuple):
    put: core.Put
    copies: int
    """How often the attention's operand repeats each of its heads."""


@dataclass(frozen=True)
class MatchDecodeAttention(MatchPass):
    name = "match-decode-attention"
    pattern = "decode_attention"

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        bias: SSAValue | None
        if isinstance(anchor, core.Attention):
            query, read_keys, read_values, bias, *_ = (*anchor.operands, None)
            if not (values := _cache(read_values)):
                _explain_other_cache(read_values)
                return None
            keys, softmax = _keys(read_keys), anchor.attrs
        elif isinstance(anchor, core.Matmul) and _is_plain_product(anchor):
            if not (values := _cache(anchor.rhs)):
                if _is_like_a_softmax(anchor.lhs):
                    _explain_other_cache(anchor.rhs)
                return None
            scores = _scores_of(anchor.lhs, build)
            keys = _keys(scores.products.rhs, transposed=True)
            query, bias = _by_heads(scores.products.lhs, keys, build), scores.bias
            if scores.biased and scores.biased.shape[:-1] != type_of(query).shape[:-1]:
                raise NearMiss("its mask is not added to [batch, heads, tokens, cache]")
            softmax = core.Softmax(scores.scale)
        else:
            return None

        require_kernel_dtype(anchor.result)
        if keys.put is values.put:
            raise NearMiss("its keys and its values are one cache")
        if (keys.put.attrs, keys.put.operands[1]) != (values.put.attrs, values.put.operands[1]):
            raise NearMiss("its keys and its values are not written at the same positions")
        mask, filling = _mask(bias) if bias else (None, None)
        attrs = DecodeAttentionAttrs(
            kernel_dtype(anchor.result),
            softmax,
            masked=mask is not None,
            fill=filling,
            consecutive=keys.put.attrs.consecutive,
            tokens_first=keys.put.attrs.axis == 1,
        )
        puts = keys.put, values.put
        rows = [put.operands[2] for put in puts]
        operands = [
            query,
            *(build.transpose(row, SWAPPED) if attrs.tokens_first else row for row in rows),
            keys.put.operands[1],
            *([mask] if mask else []),
            *(put.operands[0] for put in puts),
        ]
        if not _readers(puts, up_to=anchor).isdisjoint(value.owner for value in operands):
            raise NearMiss("one of its operands is computed from a cache that it has written")
        return Match(DecodeAttention, attrs, operands, [anchor.result, *(p.result for p in puts)])


def _cache(operand: SSAValue, transposed: bool = False) -> _Cache | None:
    """The operand must hold a matrix of tokens by channels for each batch, head and copy."""
    source, layout = source_of(operand)
    put = producer(source, core.Put)
    if not put or put.type.rank != 4 or put.attrs.axis not in (1, 2) or not layout:
        return None
    tokens, shape = put.attrs.axis, put.type.shape
    sides = (_CHANNELS, tokens) if transposed else (tokens, _CHANNELS)
    leading = [part for parts in layout[:-2] for part in parts]
    heads = parts_of([0, 3 - tokens], shape)
    copies = static_size([part.size for part in leading[len(heads) :]])
    in_order = layout[-2:] == layout_of(sides, shape) and leading[: len(heads)] == heads
    return _Cache(put, copies) if in_order and copies else None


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
        raise NearMiss("its cache grows by concatenation. Use one of a fixed size: `StaticCache`")
    if isinstance(op, core.Scatter) or _opaque(source, _WRITES):
        raise NearMiss("its cache is not a tensor of its own, written at one tensor of positions")
    if isinstance(op, core.Put) and is_cast:
        raise NearMiss("it reads its cache in another type than that is stored in")
    if isinstance(op, core.Put):
        raise NearMiss("it does not read its cache whole, with neighbouring heads sharing theirs")
    if isinstance(op, DecodeAttention) and source is not op.result:
        raise NearMiss("it reads a cache that another attention writes")


def _opaque(value: SSAValue, kinds: Sequence[str]) -> core.Opaque | None:
    op = producer(value, core.Opaque)
    return op if op and op.attrs.op.partition(".")[0] in kinds else None


def _by_heads(query: SSAValue, keys: _Cache, build: CoreBuilder) -> SSAValue:
    """The heads that share their keys may have come as more rows of one matrix."""
    rows, axis = type_of(query).shape[-2], keys.put.attrs.axis
    written = type_of(keys.put.operands[2]).shape
    groups, tokens, width = (written[index] for index in (3 - axis, axis, _CHANNELS))
    batch = keys.put.type.shape[0]  # torch 2.11 may leave the new keys' batch another name.
    stacked = 1 if rows == tokens else None
    if isinstance(rows, int) and isinstance(tokens, int) and tokens and not rows % tokens:
        stacked = rows // tokens
    if not isinstance(groups, int) or not stacked:
        raise NearMiss("it does not have a fixed number of queries for each token that it writes")
    heads = groups * keys.copies * stacked
    return build.reshape(look_through(query, core.Reshape), (batch, heads, tokens, width))


def _mask(bias: SSAValue) -> tuple[SSAValue, core.Filling | None]:
    """Kernels broadcast a mask themselves, and turn booleans into a bias."""
    bias = look_through(bias, core.Broadcast)
    fill = producer(bias, core.Fill)
    if fill and constant_of(fill.operands[0]) == 0:
        return fill.operands[1], fill.attrs
    return unwidened(bias), None


def _readers(ops: Sequence[Operation], up_to: Operation) -> set[Operation]:
    """`ops`, and all that is computed from them, short of `up_to`."""
    found, pending = set[Operation](), list(ops)
    while pending:
        if (op := pending.pop()) is not up_to and op not in found:
            found.add(op)
            pending += [use.operation for result in op.results for use in result.uses]
    return found


class _Scores(NamedTuple):
    products: core.Matmul
    scale: float
    bias: SSAValue | None = None
    biased: TensorType | None = None
    """The type that the bias is broadcast to."""


def _scores_of(weights: SSAValue, build: CoreBuilder) -> _Scores:
    """The scores that `weights` are the softmax of. Raises `NearMiss`."""
    dtype, bias, biased, scale = type_of(weights).dtype, None, None, 1.0
    value = _inside(_softmax_input(weights), dtype)
    if add := producer(value, core.Add):
        value, bias = next((p for p in either_order(add) if _are_scores(p[0])), add.operands)
        biased = add.type
    elif fill := producer(value, core.Fill):
        value, biased, bias = fill.operands[0], fill.type, _as_bias(fill, build)
    if biased and type_of(value).shape != biased.shape:
        raise NearMiss(_OTHER_SCORES)
    while scaled := _scaled(value := _inside(value, dtype)):
        value, scale = scaled[0], scale * scaled[1]
    products = producer(value, core.Matmul)
    if not products or not _is_plain_product(products):
        raise NearMiss(_OTHER_SCORES)
    return _Scores(products, scale, bias, biased)


def _is_plain_product(op: core.Matmul) -> bool:
    """Whether it multiplies two batches of matrices, neither of which is broadcast."""
    alike = type_of(op.lhs).shape[:-2] == type_of(op.rhs).shape[:-2]
    return alike and not op.addend and op.attrs.alpha == 1


def _is_like_a_softmax(weights: SSAValue) -> bool:
    quotient = producer(look_through(weights, _CONVERSIONS), core.Div)
    return bool(quotient and producer(quotient.lhs, core.Exp))


def _inside(value: SSAValue, dtype: str) -> SSAValue:
    """`value` before its reshapes and casts, which may round only to the attention's `dtype`."""
    while isinstance(op := value.owner, _CONVERSIONS):
        if op.type.dtype not in (dtype, "fp32", "fp64"):
            raise NearMiss(f"it rounds to {op.type.dtype} on the way, and the kernels do not")
        if not op.input.has_one_use():
            raise NearMiss("its scores or weights have another reader, and are never stored")
        value = op.input
    return value


def _softmax_input(weights: SSAValue) -> SSAValue:
    """The `x` in `exp(x - max(x)) / sum(exp(x - max(x)))`, along its last axis."""
    type_ = type_of(weights)
    quotient = producer(_inside(weights, type_.dtype), core.Div)
    power = producer(quotient.lhs, core.Exp) if quotient else None
    shifted = producer(power.input, core.Sub) if power else None
    if not (quotient and power and shifted) or shifted.type.shape[-1:] != type_.shape[-1:]:
        raise NearMiss(_NO_SOFTMAX)
    reductions = (core.Sum, quotient.rhs, power.result), (core.Amax, shifted.rhs, shifted.lhs)
    for kind, reduced, of in reductions:
        op = reduced.owner
        if not isinstance(op, kind) or op.input is not of or op.attrs.axes != (op.type.rank - 1,):
            raise NearMiss(_NO_SOFTMAX)
    if not weights.has_one_use():
        raise NearMiss("its weights have another reader, and are never stored")
    return shifted.lhs


def _as_bias(fill: core.Fill, build: CoreBuilder) -> SSAValue:
    if (number := fill.attrs.number) is not None and number > ABSORBING:
        raise NearMiss(f"it puts {number:g} in the place of hidden scores: add that, or use -inf")
    mask = fill.operands[1]
    zero, type_ = build.constant(0, "fp32"), TensorType.of(type_of(mask).shape, "fp32")
    return build.add_op(core.Fill.of([zero, mask], [type_], fill.attrs))


def _scaled(value: SSAValue) -> tuple[SSAValue, float] | None:
    if (quotient := producer(value, core.Div)) and (divisor := constant_of(quotient.rhs)):
        return quotient.lhs, 1 / divisor
    factors = ((x, constant_of(other)) for x, other in either_order(producer(value, core.Mul)))
    return next(((x, factor) for x, factor in factors if factor is not None), None)


def _are_scores(value: SSAValue) -> bool:
    while scaled := _scaled(value := look_through(value, _CONVERSIONS)):
        value = scaled[0]
    return isinstance(value.owner, core.Matmul)
