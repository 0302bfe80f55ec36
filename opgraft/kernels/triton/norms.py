"""An activation and the norms that it passes through, for any kernel that reads one.

A kernel loads *pieces*: the activation and each operand of the norms at some channels, and then a
mask of the channels that exist. The variance is taken about the mean, in a pass of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.declarations.views import Matrix
from opgraft.ir.fused.norm import MergedNorms, NormAttrs, merged_roles
from opgraft.kernels.triton.common import (
    Rows,
    folded,
    load,
    narrow,
    narrow_as,
    prefetch_block,
    round_as,
    type_named,
)
from opgraft.kernels.triton.epilogue import stepped


@dataclass(frozen=True)
class Norm:
    """With the place of each of its operands among the inputs."""

    attrs: NormAttrs
    residual: int | None
    weight: int | None
    epsilon: int | None
    first_step: int | None


@dataclass(frozen=True)
class Prologue:
    norms: tuple[Norm, ...]
    width: int
    row_sums: int | None
    """If the last piece of a row is shorter, all are folded into so many sums."""

    @classmethod
    def of(cls, norms: MergedNorms, width: int, row_sums: int | None = None) -> "Prologue":
        places = {name: at for at, name in enumerate(merged_roles(norms))}
        own = "residual", "weight", "epsilon", "step0"
        placed = (Norm(norm, *(places.get(p + name) for name in own)) for p, norm in norms.items())
        return cls(tuple(placed), width, row_sums)


def input_strides(norms: MergedNorms, views: Mapping[str, Matrix]) -> tuple[tuple[int, ...], ...]:
    """What is the same for all tokens has only a stride for the channels."""
    x, *others = (views[name] for name in merged_roles(norms))
    return (x.row_stride, x.col_stride), *(
        (own.row_stride, own.col_stride) if own.row_stride else (own.col_stride,) for own in others
    )


class Inputs(NamedTuple):
    tensors: tl.tuple
    strides: tl.tuple


class Source(NamedTuple):
    """Some tokens, and the channels of one piece. They broadcast against each other."""

    tensors: tl.tuple
    strides: tl.tuple
    token: tl.tensor
    exist: tl.tensor
    k: tl.tensor


@triton.jit
def prefetch_vectors(inputs: Inputs, width: tl.constexpr) -> None:
    """A norm's weights come from memory, and all else of a kernel waits for them."""
    for at in tl.static_range(1, len(inputs.tensors)):
        if len(inputs.strides[at]) == 1:  # noqa: SIM102 (this one is decided when it is compiled)
            if inputs.strides[at][0] == 1:
                prefetch_block(inputs.tensors[at], 1, width, 1, triton.next_power_of_2(width), 0)


@triton.jit
def piece_at(source: Source, start: tl.tensor, width: tl.constexpr) -> tl.tuple:
    k, piece = source.k + start, ()
    for at in tl.static_range(len(source.tensors)):
        strides = source.strides[at]
        if len(strides) == 1:
            rows = Rows(source.tensors[at], tl.full((), 1, tl.int1), strides[0])
        else:
            starts = source.tensors[at] + source.token.to(tl.int64) * strides[0]
            rows = Rows(starts, source.exist, strides[1])
        piece += (load(rows, k, width, ""),)
    return piece + ((k < width) | (tl.constexpr(width) % k.numel == 0),)  # noqa: RUF005


@triton.jit
def inverse_root(
    squares: tl.tensor, epsilon: tl.tensor, norm: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """`squares` are the rows' sums. `epsilon` is read only if the norm has no fixed one."""
    shifted = squares / width
    if norm.epsilon is None:
        shifted += tl.load(epsilon).to(tl.float32)
    else:
        shifted += norm.epsilon
    return round_as(1.0 / tl.sqrt_rn(shifted), tl.constexpr(norm.round_root))


@triton.jit
def weighted(normed: tl.tensor, weight: tl.tensor, norm: tl.constexpr) -> tl.tensor:
    scale = weight.to(tl.float32)
    if norm.one_plus_weight is not None:
        scale = round_as(scale + 1.0, tl.constexpr(norm.one_plus_weight))
    return round_as(normed, tl.constexpr(norm.round_normed)) * scale


@triton.jit
def _summed(values: tl.tensor, piece: tl.tuple, norm: tl.constexpr) -> tl.tensor:
    values = values.to(tl.float32)
    if norm.residual is not None:
        values += piece[norm.residual].to(tl.float32)
        values = round_as(values, tl.constexpr(norm.attrs.residual))
    return values


@triton.jit
def _centred(values: tl.tensor, mean: tl.tensor, piece: tl.tuple) -> tl.tensor:
    return tl.where(piece[len(piece) - 1], values - mean, 0.0)


@triton.jit
def normed(piece: tl.tuple, statistics: tl.tuple, prologue: tl.constexpr) -> tl.tensor:
    """The activation after each norm whose mean and inverse root `statistics` holds."""
    values = piece[0]
    for at in tl.static_range(len(statistics) // 2):
        values = _scaled(values, piece, statistics[2 * at], statistics[2 * at + 1], prologue, at)
    return values


@triton.jit
def _scaled(
    values: tl.tensor, piece: tl.tuple, mean: tl.tensor, root: tl.tensor, prologue: tl.constexpr,
    index: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    norm: tl.constexpr = prologue.norms[index]
    attrs: tl.constexpr = norm.attrs
    values = _summed(values, piece, norm)
    if attrs.centred:
        values = _centred(values, mean, piece)
    values *= root
    if attrs.weight:
        values = weighted(values, piece[norm.weight], attrs)
    values = narrow_as(values, tl.constexpr(attrs.dtype))
    for at in tl.static_range(len(attrs.epilogue)):
        values = stepped(values, attrs, at, piece[norm.first_step + at])
    return values


@triton.jit
def _moment(
    pieces: tl.tuple, known: tl.tuple, prologue: tl.constexpr, squares: tl.constexpr
) -> tl.tensor:
    """Of what the next norm reads. For a centred one's `squares`, `known` ends in its mean."""
    norm: tl.constexpr = prologue.norms[len(known) // 2]
    sums = 0.0
    for at in tl.static_range(len(pieces)):
        values = _summed(normed(pieces[at], known, prologue), pieces[at], norm)
        if squares and norm.attrs.centred:
            values = _centred(values, known[len(known) - 1], pieces[at])
        values = values * values if squares else values
        if values.numel < pieces[0][0].numel:
            count: tl.constexpr = prologue.row_sums
            sums, values = folded(sums, count), folded(values, count)
        sums += values
    return sums


@triton.jit
def _over_row(
    held: tl.tuple, read: tl.constexpr, source: tl.tuple, rounds: tl.constexpr, known: tl.tuple,
    prologue: tl.constexpr, how: tl.constexpr, squares: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = _moment(held if len(held) else read(source, 0, how), known, prologue, squares)
    if not len(held):
        for round in range(1, rounds):
            sums += _moment(read(source, round, how), known, prologue, squares)
    return sums


@triton.jit
def statistics_of(
    held: tl.tuple, read: tl.constexpr, total: tl.constexpr, source: tl.tuple,
    rounds: tl.constexpr, prologue: tl.constexpr, how: tl.constexpr, count: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For the first `count` norms, from the pieces of a whole row if they are `held`.

    Otherwise each pass calls `read(source, round, how)`. `total` adds up a token's partial sums.
    """
    width: tl.constexpr = prologue.width
    known = ()  # type: tl.tuple
    for at in tl.static_range(count):
        if prologue.norms[at].attrs.centred:
            sums = _over_row(held, read, source, rounds, known, prologue, how, False)
            known += (total(sums) / width,)
        sums = total(_over_row(held, read, source, rounds, known, prologue, how, True))
        root = _root_of(sums, source[0], prologue, at)
        known += (root,) if prologue.norms[at].attrs.centred else (root, root)
    return known


@triton.jit
def _root_of(
    squares: tl.tensor, tensors: tl.tuple, prologue: tl.constexpr, index: tl.constexpr
) -> tl.tensor:
    norm: tl.constexpr = prologue.norms[index]
    attrs: tl.constexpr = norm.attrs
    epsilon = tensors[0] if norm.epsilon is None else tensors[norm.epsilon]
    return inverse_root(squares, epsilon, attrs, tl.constexpr(prologue.width))


@triton.jit
def _chunk(source: Source, round: tl.tensor, width: tl.constexpr) -> tl.tuple:
    return (piece_at(source, round * source.k.numel, width),)


@triton.jit
def _by_token(sums: tl.tensor) -> tl.tensor:
    """One token's is a scalar, whose layout cannot clash with that of any piece."""
    if sums.shape[0] == 1:
        sums = tl.sum(sums)
    else:
        for axis in tl.static_range(len(sums.shape) - 1, 0, -1):
            sums = tl.sum(sums, axis, keep_dims=True)
    return sums


@triton.jit
def row_statistics(
    held: tl.tuple, source: Source, prologue: tl.constexpr, count: tl.constexpr
) -> tl.tuple:
    """For pieces that are tensors, with the tokens along their first axis."""
    width: tl.constexpr = prologue.width
    rounds: tl.constexpr = triton.cdiv(width, source.k.numel)
    if rounds == 1 and not len(held):
        held = _chunk(source, 0, width)
    return statistics_of(held, _chunk, _by_token, source, rounds, prologue, width, count)


@triton.jit
def store_normed(
    inputs: Inputs, token: tl.tensor, exist: tl.tensor, out: tl.tensor, sum: tl.tensor,
    prologue: tl.constexpr, chunk: tl.constexpr,
) -> None:  # fmt: skip
    """The first norm's results. A row of at most one `chunk` stays in registers."""
    width: tl.constexpr = prologue.width
    norm: tl.constexpr = prologue.norms[0]
    token, k = token[:, None], tl.arange(0, chunk)[None, :]
    source = Source(inputs.tensors, inputs.strides, token, exist[:, None], k)
    held = _chunk(source, 0, width) if width <= chunk else ()
    statistics = row_statistics(held, source, prologue, 1)
    for start in range(0, width, chunk):
        piece = held[0] if width <= chunk else piece_at(source, start, width)
        offsets, mask = token * width + start + k, source.exist & (start + k < width)
        tl.store(out + offsets, normed(piece, statistics, prologue), mask)
        if norm.residual is not None:
            summed = _summed(piece[0], piece, norm)
            tl.store(sum + offsets, narrow(summed, type_named(norm.attrs.residual)), mask)
