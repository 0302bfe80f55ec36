"""Linear layers on one activation, which a norm may scale first, in one launch.

The weights' sizes and strides are compile-time constants. The token count is not.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from opgraft.ir.fused.gated_mlp import GatedMlpAttrs
from opgraft.ir.fused.linear import Layer, LayerNames, LinearAttrs
from opgraft.ir.fused.rms_norm import RmsNormAttrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.triton.common import Tile, await_operands, narrow, prefetch_block, span
from opgraft.kernels.triton.epilogue import allows_fp_fusion, finish
from opgraft.kernels.triton.instance import Instance, Pointers
from opgraft.kernels.triton.rows import Rows
from opgraft.kernels.triton.sums import Stored, first_step, sums_of
from opgraft.kernels.views import Matrix


@dataclass(frozen=True)
class Placed:
    """A layer, with its weight's layout and its share of the channel tiles."""

    layer: Layer
    out_features: int
    out_stride: int
    in_stride: int
    first_tile: int
    end_tile: int


@dataclass(frozen=True)
class _Work:
    """All that is fixed when the kernel is compiled."""

    placed: tuple[Placed, ...]
    gated: bool
    """Whether the one result is the product of the two layers."""
    norm: RmsNormAttrs | None
    in_features: int
    across: int
    """The channel tiles of all results."""
    workgroups: int | None
    """So many persistent ones each take every n-th tile."""
    use_matrix_units: bool
    depth: int
    """The input channels of one step."""
    fold: int | None
    """Off the matrix units: how many neighbouring products share one accumulator."""
    chunk: int | None
    """How much of a row a norm reads at once."""
    early_load: bool
    """Whether the first step's weights are loaded before the wait, and not just prefetched."""
    slices: int
    length: int
    """Of one slice of the input channels."""


@triton.jit
def _prefetch_step(
    weights: tl.tuple,
    index: tl.constexpr,
    first: tl.tensor,
    begin: tl.tensor,
    work: tl.constexpr,
    channels: tl.constexpr,
) -> None:
    placed: tl.constexpr = work.placed[index]
    out_stride: tl.constexpr = placed.out_stride
    in_stride: tl.constexpr = placed.in_stride
    depth: tl.constexpr = work.depth
    corner = weights[index] + first * out_stride + begin.to(tl.int64) * in_stride
    rows, cols = placed.out_features - first, work.in_features - begin
    if in_stride == 1:
        prefetch_block(corner, rows, cols, channels, depth, out_stride)
    elif out_stride == 1:
        prefetch_block(corner, cols, rows, depth, channels, in_stride)


@triton.jit
def weight_rows(weight: tl.tensor, placed: tl.constexpr, channel: tl.tensor) -> Rows:
    in_stride: tl.constexpr = placed.in_stride
    return Rows(weight + channel * placed.out_stride, channel < placed.out_features, in_stride)


@triton.jit(do_not_specialize=["tokens", "immutable"])
def linear(
    x: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    weights: tl.tuple,
    operands: tl.tuple,
    outs: tl.tuple,
    scratch: tl.tensor,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    scale_stride: tl.tensor,
    operand_strides: tl.tuple,
    immutable: tl.tensor,
    work: tl.constexpr,
    adds_slices: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """A workgroup computes one slice of one tile. A second launch then `adds_slices`."""
    if work.workgroups is None:
        _tile(
            tl.program_id(0), x, scale, epsilon, weights, operands, outs, scratch, tokens,
            x_strides, scale_stride, operand_strides, immutable, work, adds_slices, tile_tokens,
            tile_channels, dependent_launch,
        )  # fmt: skip
    else:
        number = tl.program_id(0)
        while number < tl.cdiv(tokens, tile_tokens) * work.across:
            _tile(
                number, x, scale, epsilon, weights, operands, outs, scratch, tokens,
                x_strides, scale_stride, operand_strides, immutable, work, adds_slices, tile_tokens,
                tile_channels, dependent_launch,
            )  # fmt: skip
            number += work.workgroups


@triton.jit
def _tile(
    number: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    weights: tl.tuple,
    operands: tl.tuple,
    outs: tl.tuple,
    scratch: tl.tensor,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    scale_stride: tl.tensor,
    strides: tl.tuple,
    immutable: tl.tensor,
    work: tl.constexpr,
    adds_slices: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    slices: tl.constexpr = work.slices
    together: tl.constexpr = 1 if adds_slices else slices
    part, number = number % together, number // together
    token, position = span(number // work.across, tile_tokens), number % work.across
    x_rows = Rows(x + token * x_strides[0], token < tokens, x_strides[1])
    begin = part * work.length
    for index in tl.static_range(len(outs)):
        if (position >= work.placed[index].first_tile) & (position < work.placed[index].end_tile):
            channel_tile = position - work.placed[index].first_tile
            channel = span(channel_tile, tile_channels)
            tile = Tile((token,), x_rows.exist, channel, channel < work.placed[index].out_features)
            if adds_slices:
                if dependent_launch:
                    await_operands()
                sums, ups = _added_slices(scratch, number, tile, work)
            else:
                if dependent_launch:
                    _start_early(
                        weights, index, channel_tile, begin, immutable, work, tile_channels
                    )
                stored = _stored(weights, scale, scale_stride, index, channel, work)
                early = first_step(stored, begin, work)
                if dependent_launch:
                    gdc_wait()
                sums, ups = sums_of(x_rows, stored, early, epsilon, begin, work)
            if together > 1:
                exist = tile.rows_exist[:, None]
                tl.store(_slice(scratch, number, part, 0, tile, work), sums, exist)
                if work.gated:
                    tl.store(_slice(scratch, number, part, 1, tile, work), ups, exist)
            else:
                _store(sums, ups, operands, strides, outs[index], index, tile, work)


@triton.jit
def _start_early(
    weights: tl.tuple,
    index: tl.constexpr,
    channel_tile: tl.tensor,
    begin: tl.tensor,
    immutable: tl.tensor,
    work: tl.constexpr,
    channels: tl.constexpr,
) -> None:
    """Weights that are not `immutable` may be the result of a kernel that is still running.

    Then this one waits before it loads them, and before it lets any later kernel start.
    """
    if (immutable == 0) | (not work.early_load):
        first = channel_tile.to(tl.int64) * channels
        _prefetch_step(weights, index, first, begin, work, channels)
        if work.gated:
            _prefetch_step(weights, 1, first, begin, work, channels)
    if immutable == 0:
        gdc_wait()
    gdc_launch_dependents()


@triton.jit
def _stored(
    weights: tl.tuple,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    index: tl.constexpr,
    channel: tl.tensor,
    work: tl.constexpr,
) -> Stored:
    placed: tl.constexpr = work.placed[index]
    up: tl.constexpr = work.placed[-1]
    rows = weight_rows(weights[index], placed, channel)
    return Stored(
        rows,
        weight_rows(weights[1], up, channel) if work.gated else rows,
        rows if scale is None else Rows(scale, tl.full((), 1, tl.int1), scale_stride),
    )


@triton.jit
def _slice(
    scratch: tl.tensor,
    number: tl.tensor,
    part: tl.tensor,
    which: tl.constexpr,
    tile: Tile,
    work: tl.constexpr,
) -> tl.tensor:
    rows: tl.constexpr = tile.rows_exist.numel
    cols: tl.constexpr = tile.channels.numel
    block = (number.to(tl.int64) * work.slices + part) * (1 + work.gated) + which
    return scratch + (block * rows + tl.arange(0, rows)[:, None]) * cols + tl.arange(0, cols)


@triton.jit
def _added_slices(
    scratch: tl.tensor, number: tl.tensor, tile: Tile, work: tl.constexpr
) -> tl.tuple:
    """In the order of the slices, so that a call repeats bit for bit."""
    sums = tl.zeros((tile.rows_exist.numel, tile.channels.numel), tl.float32)
    ups, exist = sums, tile.rows_exist[:, None]
    for part in tl.static_range(tl.constexpr(work.slices)):
        sums += tl.load(_slice(scratch, number, part, 0, tile, work), exist, 0.0)
        if work.gated:
            ups += tl.load(_slice(scratch, number, part, 1, tile, work), exist, 0.0)
    return sums, ups


@triton.jit
def _store(
    sums: tl.tensor,
    ups: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    out: tl.tensor,
    index: tl.constexpr,
    tile: Tile,
    work: tl.constexpr,
) -> None:
    placed: tl.constexpr = work.placed[index]
    layer: tl.constexpr = placed.layer
    up: tl.constexpr = work.placed[-1].layer
    result = finish(sums, layer, operands[index], strides[index], tile)
    if work.gated:
        result *= finish(ups, up, operands[1], strides[1], tile)
    offsets = tile.rows[0][:, None] * placed.out_features + tile.channels[None, :]
    mask = tile.rows_exist[:, None] & tile.channels_exist[None, :]
    tl.store(out + offsets, narrow(result, out.dtype.element_ty), mask)


def place(layer: Layer, weight: Matrix, variant: Variant, first_tile: int = 0) -> Placed:
    rows = weight if layer.weight_axes == "out_in" else weight.transposed
    end_tile = first_tile + variant.grid(1, rows.rows)
    return Placed(layer, rows.rows, rows.row_stride, rows.col_stride, first_tile, end_tile)


def operand_strides(
    names: LayerNames, matrices: Mapping[str, Matrix]
) -> tuple[tuple[int, ...], ...]:
    """For `finish`. What is the same for all tokens has only a stride for the channels."""

    def strides(matrix: Matrix) -> tuple[int, ...]:
        return (matrix.row_stride, matrix.col_stride)[not matrix.row_stride :]

    return tuple(strides(matrices[name]) if name else (0,) for name in (names.addend, *names.steps))


def instantiate(attrs: LinearAttrs, variant: Variant, matrices: Mapping[str, Matrix]) -> Instance:
    x, scale, gated = matrices["x"], matrices.get("norm_weight"), isinstance(attrs, GatedMlpAttrs)
    placed: list[Placed] = []
    for layer, names in zip(attrs.layers, attrs.names, strict=True):
        first_tile = placed[-1].end_tile if placed and not gated else 0
        placed.append(place(layer, matrices[names.weight], variant, first_tile))
    pointers: dict[str, Pointers] = {
        "x": "x",
        "scale": "norm_weight",
        "epsilon": "norm_epsilon",
        "scratch": "scratch",
        "weights": tuple(names.weight for names in attrs.names),
        "operands": tuple((names.addend, *names.steps) for names in attrs.names),
        "outs": tuple(names.out for names in attrs.names if names.out in matrices),
    }
    params, depth = variant.params, variant.params["depth"]
    length = depth * max(triton.cdiv(x.cols, depth * params.get("split_k", 1)), 1)
    work = _Work(
        tuple(placed),
        gated,
        attrs.norm,
        in_features=x.cols,
        across=placed[-1].end_tile,
        workgroups=params.get("workgroups"),
        use_matrix_units=variant.kernel == "matrix_units",
        depth=depth,
        fold=params.get("fold"),
        chunk=params.get("chunk"),
        early_load=bool(params.get("early_load")),
        slices=max(triton.cdiv(x.cols, length), 1),
        length=length,
    )
    arguments = {
        "tokens": x.rows,
        "x_strides": (x.row_stride, x.col_stride),
        "scale_stride": scale.col_stride if scale else 0,
        "operand_strides": tuple(operand_strides(names, matrices) for names in attrs.names),
        "immutable": 0,
        "work": work,
        "adds_slices": False,
    }
    tiles = variant.grid(x.rows, 1) * work.across
    instance = partial(Instance, linear, variant, fp_fusion=allows_fp_fusion(attrs.layers))
    if work.slices == 1:
        return instance(work.workgroups or tiles, pointers, arguments)
    adding = instance(tiles, pointers, {**arguments, "adds_slices": True})
    scratch = tiles * work.slices * (1 + gated) * math.prod(variant.tile)
    return instance(tiles * work.slices, pointers, arguments, scratch, adding)
