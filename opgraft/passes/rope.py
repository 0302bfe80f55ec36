"""Matches RoPE by its formulas: each channel is `x[a] * cos ± x[b] * sin`, or a copy of `x[a]`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.rope import Pairing, Rope, RopeAttrs, Rotated, Sign, members
from opgraft.ir.op import Op
from opgraft.ir.types import Shape, broadcasts_to, type_of
from opgraft.passes.channels import (
    CHANNELS,
    FORMULA,
    SIGN,
    SOURCES,
    Formulas,
    Tracer,
    are_products,
    can_trace,
    may_hold_sums,
    moved_factor,
)
from opgraft.passes.draft import Match
from opgraft.passes.matching import MatchPass, NearMiss, require_kernel_dtype
from opgraft.passes.values import (
    kernel_dtype,
    look_through,
    only_user,
    producer,
    rounded_result,
    unshaped,
    unwidened,
    users,
)

_Integers = NDArray[np.int64]

_NO_ROTATION = (
    "it is not `x * cos + partner * sin`, with a fixed number of channels that are paired as two "
    "halves or as neighbours"
)
_NEARBY = 8
_CUTS = ("slice", "split", "getitem")


class _Terms(NamedTuple):
    """For each rotated channel, two terms `sign * x[channel] * cache[column]`."""

    signs: _Integers
    channels: _Integers
    caches: _Integers
    columns: _Integers


@dataclass(frozen=True)
class MatchRope(MatchPass):
    name = "match-rope"
    pattern = "rope"
    last_first = True

    def match(self, anchor: Op[Any], build: CoreBuilder) -> Match | None:
        if not isinstance(anchor, core.Add | core.Sub | core.Concat | core.Scatter):
            return None
        if not may_hold_sums(anchor.result):
            if isinstance(anchor, core.Concat) and _is_unmatched_rotate_half(anchor):
                raise NearMiss(_NO_ROTATION)
            return None
        # The members of a pair lie along the last axis, or are stacked along one of the last two.
        miss = None
        terms = (producer(term, core.Mul) for term in anchor.operands)
        can_regroup = any(moved_factor(term) for term in terms if term)
        regroupings = (False, True) if can_regroup else (False,)
        axis_counts = (2, 1) if 2 in anchor.type.shape[-2:] else (1,)
        for regroups, axes in itertools.product(regroupings, axis_counts):
            if axes <= anchor.type.rank and can_trace(anchor.result, axes):
                try:
                    if match := _rotation(anchor.result, axes, regroups, build):
                        return match
                except NearMiss as error:
                    miss = error
        if miss:
            raise miss
        if isinstance(anchor, core.Concat) and _joins_rotated_halves(anchor):
            raise NearMiss(_NO_ROTATION)
        return None


def _rotation(value: SSAValue, axes: int, regroups: bool, build: CoreBuilder) -> Match | None:
    result = _rounded_through_reshape(value)
    tracer = Tracer(type_of(result).dtype, build if regroups else None)
    leading = type_of(value).shape[:-axes]
    formulas = tracer.trace(value, axes).reshape(-1, *FORMULA)
    rotated = np.flatnonzero(are_products(formulas))
    if not len(rotated) or rotated[-1] - rotated[0] + 1 != len(rotated):
        return None
    start, pairs = int(rotated[0]), len(rotated) // 2

    miss = None
    for x in dict.fromkeys(formulas[start, 0, SOURCES].tolist()):
        terms = _terms_of(x, formulas[rotated])
        if terms is None or not _copies_the_rest(x, formulas, rotated, terms):
            continue
        try:
            require_kernel_dtype(value)
            if not broadcasts_to(leading, (1,) * len(leading) + tracer.sources[x].leading):
                raise NearMiss("the tables have rows that the rotated tensor does not")
            reads, writes, terms = _pairing(terms, pairs)
            signs = _signs(terms, writes, pairs)
            columns = [_columns(terms, term, writes, pairs) for term in (0, 1)]
        except NearMiss as error:
            miss = miss or error
            continue
        first = int(terms.channels.min()) - start
        operands = [_view(tracer, x, range(first, first + len(formulas)), build, leading)]
        operands += [_view(tracer, terms.caches[0, term], columns[term], build) for term in (0, 1)]
        attrs = RopeAttrs((Rotated(kernel_dtype(result), start),), pairs, reads, writes, signs)
        return Match(Rope, attrs, operands, [result])
    # With copied channels around it, the rotation itself comes up next, and says what is wrong.
    if miss and len(rotated) == len(formulas):
        raise miss
    return None


def _rounded_through_reshape(value: SSAValue) -> SSAValue:
    reshape = only_user(value, core.Reshape)
    if reshape and rounded_result(reshape.result) is not reshape.result:
        value = reshape.result
    return rounded_result(value)


def _terms_of(x: int, formulas: Formulas) -> _Terms | None:
    """None unless each channel mixes two channels of `x`, and each of those is read twice."""
    is_x = formulas[..., SOURCES] == x
    if not (is_x.sum(-1) == 1).all():
        return None
    sources, channels = formulas[..., SOURCES], formulas[..., CHANNELS]
    fields = (field.reshape(-1, 2) for field in (channels[is_x], sources[~is_x], channels[~is_x]))
    terms = _Terms(formulas[..., SIGN], *fields)
    mixes = (terms.channels[:, 0] != terms.channels[:, 1]).all()
    _, reads = np.unique(terms.channels, return_counts=True)
    return terms if mixes and (reads == 2).all() else None


def _copies_the_rest(x: int, formulas: Formulas, rotated: _Integers, terms: _Terms) -> bool:
    """Whether the other channels are the neighbours that the rotated ones have in `x`."""
    copied = np.delete(np.arange(len(formulas)), rotated)
    copies, offset = formulas[copied, 0], terms.channels.min() - rotated[0]
    return bool(
        (copies[:, SIGN] == 1).all()
        and (copies[:, SOURCES.start] == x).all()
        and (copies[:, CHANNELS.start] == copied + offset).all()
    )


def _pairing(terms: _Terms, pairs: int) -> tuple[Pairing, Pairing, _Terms]:
    """How pairs are read and written, and the terms with each channel's own member first."""
    channels = terms.channels - terms.channels.min()
    for reads, writes in itertools.product(get_args(Pairing), repeat=2):
        own, partner = np.full((2, len(channels)), -1)
        (a, b), (first, second) = members(reads, pairs), members(writes, pairs)
        own[first], own[second], partner[first], partner[second] = a, b, b, a
        order = np.where((channels[:, 0] == own)[:, None], [0, 1], [1, 0])
        if (np.take_along_axis(channels, order, 1) == np.stack([own, partner], 1)).all():
            return reads, writes, _Terms(*(np.take_along_axis(f, order, 1) for f in terms))
    raise NearMiss("its channels are paired neither as two halves nor as neighbours")


def _signs(terms: _Terms, writes: Pairing, pairs: int) -> tuple[Sign, Sign]:
    first, second = (set(terms.signs[part, 1].tolist()) for part in members(writes, pairs))
    if (terms.signs[:, 0] != 1).any() or len(first) > 1 or len(second) > 1:
        raise NearMiss("its signs are not those of a rotation")
    return first.pop(), second.pop()


def _columns(terms: _Terms, term: int, writes: Pairing, pairs: int) -> range:
    """The used columns of the cos or sin cache: one for each pair, or one for each channel."""
    columns = terms.columns[:, term]
    first, second = (columns[part] for part in members(writes, pairs))
    used = (first if (first == second).all() else columns).tolist()
    step = used[1] - used[0] if len(used) > 1 else 1
    if (terms.caches[:, term] != terms.caches[0, term]).any():
        raise NearMiss("its channels do not all read the same cosine table and sine table")
    if step < 1 or used != [*range(used[0], used[-1] + 1, step)]:
        raise NearMiss("a table has neither a column for each pair nor one for each channel")
    return range(used[0], used[-1] + 1, step)


def _view(
    tracer: Tracer, index: int, part: range, build: CoreBuilder, leading: Shape | None = None
) -> SSAValue:
    """Some channels of a source, in the type that they are stored in."""
    source = tracer.sources[index]
    view = tracer.views.get(source)
    if (
        view is None
        or unwidened(view) is not view
        or leading not in (None, type_of(view).shape[:-1])
    ):
        view = build.reshape(source.value, (*(leading or source.leading), source.width))
    return build.slice(view, -1, part)


def _joins_rotated_halves(concat: Op[Any]) -> bool:
    """Whether it has two parts, which are sums of products of the same four factors."""
    factors = []
    for part in concat.operands:
        total = producer(unshaped(part), (core.Add, core.Sub))
        products = [producer(term, core.Mul) for term in (total.operands if total else ())]
        factors.append({factor for p in products if p for factor in p.operands})
    return len(factors) == 2 and len(factors[0]) == 4 and factors[0] == factors[1]


def _is_unmatched_rotate_half(concat: Op[Any]) -> bool:
    """Whether it is like `rotate_half`, and feeds a product that no match or remark has taken."""
    parts = [unshaped(part) for part in concat.operands]
    negated = {isinstance(part.owner, core.Neg) for part in parts}
    if len(negated) < 2 or len(set(map(_whole_of, parts))) > 1:
        return False
    terms = _readers({concat}, up_to=(core.Add, core.Sub))
    # A remark past the next product is about another rotation.
    joins = _readers({op for op in terms if isinstance(op, core.Add | core.Sub)}, up_to=(core.Mul,))
    is_told = any(r.pattern == "rope" for op in terms | joins for r in op.remarks or ())
    return not is_told and any(isinstance(op, core.Mul) for op in terms)


def _readers(level: set[Op[Any]], up_to: tuple[type, ...]) -> set[Op[Any]]:
    """The unfused ops shortly after them."""
    found = set[Op[Any]]()
    for _ in range(_NEARBY):
        level = {reader for op in level for value in op.results for reader in users(value, Op)}
        found |= (level := {op for op in level if not isinstance(op, FusedOp)})
        level = {op for op in level if not isinstance(op, up_to)}
    return found


def _whole_of(part: SSAValue) -> SSAValue:
    """A slice along a dynamic axis may be opaque."""
    part = look_through(part, (*core.VIEWS, core.Neg, core.Cast))
    opaque = producer(part, core.Opaque)
    is_slice = opaque and opaque.operands and opaque.attrs.op.lower().startswith(_CUTS)
    return _whole_of(opaque.operands[0]) if opaque and is_slice else part
