"""Linear layers on one activation, which a norm may scale first, in one launch.

The weights' sizes and strides are compile-time constants. The token count is not.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from opgraft.ir.fused.gated_mlp import GatedMlpAttrs
from opgraft.ir.fused.linear import Layer, LayerNames, LinearAttrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.matrix import Matrix
from opgraft.kernels.triton.common import Tile, await_operands, narrow, prefetch, span
from opgraft.kernels.triton.epilogue import finish
from opgraft.kernels.triton.instance import Instance, Pointers
from opgraft.kernels.triton.sums import Rows, inverse_roots, multiply_and_sum, on_matrix_units

_SECTOR_BITS = tl.constexpr(256)
"""What one prefetch is sure to bring into L2."""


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
class _Layers:
    """Triton would take a bare tuple apart."""

    placed: tuple[Placed, ...]


@triton.jit
def _prefetch_block(
    corner: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
    row_stride: tl.constexpr,
) -> None:
    """Its columns touch in memory. It is clamped to the `rows` x `cols` that exist."""
    step: tl.constexpr = min(tile_cols, _SECTOR_BITS // corner.dtype.element_ty.primitive_bitwidth)
    row = tl.minimum(tl.arange(0, tile_rows), rows - 1).to(tl.int64)
    col = tl.minimum(tl.arange(0, tile_cols // step) * step, cols - 1)
    prefetch(corner + row[:, None] * row_stride + col[None, :])


@triton.jit
def _prefetch_weights(
    weight: tl.tensor,
    placed: tl.constexpr,
    tile: tl.tensor,
    in_features: tl.constexpr,
    channels: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    out_stride: tl.constexpr = placed.out_stride
    in_stride: tl.constexpr = placed.in_stride
    first = tile.to(tl.int64) * channels
    corner, left = weight + first * out_stride, placed.out_features - first
    if in_stride == 1:
        _prefetch_block(corner, left, in_features, channels, depth, out_stride)
    elif out_stride == 1:
        _prefetch_block(corner, in_features, left, depth, channels, in_stride)


@triton.jit
def weight_rows(weight: tl.tensor, placed: tl.constexpr, channel: tl.tensor) -> Rows:
    in_stride: tl.constexpr = placed.in_stride
    return Rows(weight + channel * placed.out_stride, channel < placed.out_features, in_stride)


@triton.jit(do_not_specialize=["tokens"])
def linear(
    x: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    weights: tl.tuple,
    operands: tl.tuple,
    outs: tl.tuple,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    scale_stride: tl.tensor,
    operand_strides: tl.tuple,
    in_features: tl.constexpr,
    norm: tl.constexpr,
    layers: tl.constexpr,
    across: tl.constexpr,
    workgroups: tl.constexpr,
    use_matrix_units: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    depth: tl.constexpr,
    fold: tl.constexpr,
    chunk: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """A workgroup computes one tile. Of so many persistent `workgroups`, each takes every n-th."""
    if workgroups is None:
        _tile(
            tl.program_id(0), x, scale, epsilon, weights, operands, outs, tokens, x_strides,
            scale_stride, operand_strides, in_features, norm, layers, across, use_matrix_units,
            tile_tokens, tile_channels, depth, fold, chunk, dependent_launch,
        )  # fmt: skip
    else:
        number = tl.program_id(0)
        while number < tl.cdiv(tokens, tile_tokens) * across:
            _tile(
                number, x, scale, epsilon, weights, operands, outs, tokens, x_strides,
                scale_stride, operand_strides, in_features, norm, layers, across, use_matrix_units,
                tile_tokens, tile_channels, depth, fold, chunk, dependent_launch,
            )  # fmt: skip
            number += workgroups


@triton.jit
def _tile(
    number: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    weights: tl.tuple,
    operands: tl.tuple,
    outs: tl.tuple,
    tokens: tl.tensor,
    x_strides: tl.tuple,
    scale_stride: tl.tensor,
    operand_strides: tl.tuple,
    in_features: tl.constexpr,
    norm: tl.constexpr,
    layers: tl.constexpr,
    across: tl.constexpr,
    use_matrix_units: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    depth: tl.constexpr,
    fold: tl.constexpr,
    chunk: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """With two weights and one result, it is the product of the two layers."""
    gated: tl.constexpr = len(weights) > len(outs)
    token = span(number // across, tile_tokens)
    x_rows = Rows(x + token * x_strides[0], token < tokens, x_strides[1])
    for index in tl.static_range(len(outs)):
        _layer(
            x_rows, token, scale, epsilon, weights, operands, outs[index], scale_stride,
            operand_strides, index, gated, in_features, norm, layers, number % across,
            use_matrix_units, tile_channels, depth, fold, chunk, dependent_launch,
        )  # fmt: skip


@triton.jit
def _layer(
    x: Rows,
    token: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    weights: tl.tuple,
    operands: tl.tuple,
    out: tl.tensor,
    scale_stride: tl.tensor,
    strides: tl.tuple,
    index: tl.constexpr,
    gated: tl.constexpr,
    in_features: tl.constexpr,
    norm: tl.constexpr,
    layers: tl.constexpr,
    position: tl.tensor,
    use_matrix_units: tl.constexpr,
    tile_channels: tl.constexpr,
    depth: tl.constexpr,
    fold: tl.constexpr,
    chunk: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """Computes the channel tile at `position`, if that is one of this layer's."""
    placed: tl.constexpr = layers.placed[index]
    up: tl.constexpr = layers.placed[-1]
    layer: tl.constexpr = placed.layer
    up_layer: tl.constexpr = up.layer
    if (position >= placed.first_tile) & (position < placed.end_tile):
        channel_tile = position - placed.first_tile
        channel = span(channel_tile, tile_channels)
        if dependent_launch:
            _prefetch_weights(
                weights[index], placed, channel_tile, in_features, tile_channels, depth
            )
            if gated:
                _prefetch_weights(weights[1], up, channel_tile, in_features, tile_channels, depth)
            await_operands()

        if norm is None:
            roots = tl.zeros(token.shape, tl.float32)
        else:
            roots = inverse_roots(x, epsilon, norm, in_features, chunk)
        rows = weight_rows(weights[index], placed, channel)
        second = weight_rows(weights[1], up, channel) if gated else None
        if use_matrix_units:
            sums, ups = on_matrix_units(
                x, rows, second, roots, scale, scale_stride, norm, in_features, depth
            )
        else:
            sums, ups = multiply_and_sum(
                x, rows, second, roots, scale, scale_stride, norm, in_features, depth, fold
            )

        tile = Tile((token,), x.exist, channel, rows.exist)
        result = finish(sums, layer, operands[index], strides[index], tile)
        if gated:
            result *= finish(ups, up_layer, operands[1], strides[1], tile)
        offsets = token[:, None] * placed.out_features + channel[None, :]
        mask = x.exist[:, None] & rows.exist[None, :]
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
        "weights": tuple(names.weight for names in attrs.names),
        "operands": tuple((names.addend, *names.steps) for names in attrs.names),
        "outs": tuple(names.out for names in attrs.names if names.out in matrices),
    }
    arguments = {
        "tokens": x.rows,
        "x_strides": (x.row_stride, x.col_stride),
        "scale_stride": scale.col_stride if scale else 0,
        "operand_strides": tuple(operand_strides(names, matrices) for names in attrs.names),
        "in_features": x.cols,
        "norm": attrs.norm,
        "layers": _Layers(tuple(placed)),
        "across": placed[-1].end_tile,
        "use_matrix_units": variant.kernel == "matrix_units",
    }
    grid = variant.params.get("workgroups") or variant.grid(x.rows, 1) * placed[-1].end_tile
    return Instance(linear, variant, grid, pointers, arguments)
