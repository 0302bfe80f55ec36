"""`out = alpha * (x @ weight) + beta * addend`, for few tokens.

The weight's sizes and strides are compile-time constants. The token count is not.
"""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.matrix import Matrix
from opgraft.kernels.triton.common import INTERPRETED, await_operands, narrow, prefetch, span
from opgraft.kernels.triton.instance import Instance

_SECTOR_BITS = tl.constexpr(256)
"""What one prefetch is sure to bring into L2."""


class _Rows(NamedTuple):
    """A tile's rows of one operand, each running along the input channels."""

    starts: tl.tensor
    exist: tl.tensor
    stride: tl.tensor


@triton.jit
def _load(rows: _Rows, k: tl.tensor, end: tl.constexpr, eviction: tl.constexpr) -> tl.tensor:
    mask = rows.exist
    if tl.constexpr(end) % k.numel:
        mask &= k < end
    return tl.load(rows.starts + k.to(tl.int64) * rows.stride, mask, 0.0, eviction_policy=eviction)


@triton.jit
def _with_new_axes(rows: _Rows, axes: tl.constexpr) -> _Rows:
    return _Rows(tl.expand_dims(rows.starts, axes), tl.expand_dims(rows.exist, axes), rows.stride)


@triton.jit
def _multiply_and_sum(
    x: _Rows, weight: _Rows, in_features: tl.constexpr, depth: tl.constexpr, fold: tl.constexpr
) -> tl.tensor:
    """Each step adds up `fold` neighbouring products at once, which saves registers."""
    sums = tl.zeros((x.starts.numel, weight.starts.numel, depth // fold), tl.float32)
    # Both sides are loaded at the product's rank. Axes that were added after the load would send
    # them through shared memory, into another layout.
    tokens, channels = _with_new_axes(x, (1, 2, 3)), _with_new_axes(weight, (0, 2, 3))
    step = (tl.arange(0, depth // fold)[:, None] * fold + tl.arange(0, fold))[None, None, :, :]
    for start in range(0, in_features, depth):
        w = _load(channels, start + step, in_features, "evict_first")
        a = _load(tokens, start + step, in_features, "")
        sums += tl.sum(w.to(tl.float32) * a.to(tl.float32), 3)
    return tl.sum(sums, 2)


@triton.jit
def _on_matrix_units(
    x: _Rows, weight: _Rows, in_features: tl.constexpr, depth: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((weight.starts.numel, x.starts.numel), tl.float32)
    tokens, channels = _with_new_axes(x, 1), _with_new_axes(weight, 1)
    for start in range(0, in_features, depth):
        k = start + tl.arange(0, depth)[None, :]
        w, a = _load(channels, k, in_features, "evict_first"), _load(tokens, k, in_features, "")
        if INTERPRETED or w.dtype != a.dtype or w.dtype == tl.float32:
            # The default for fp32 would be tf32; the interpreter cannot multiply bf16.
            sums = tl.dot(w.to(tl.float32), a.to(tl.float32).T, sums, input_precision="ieee")
        else:
            sums = tl.dot(w, a.T, sums)
    return sums.T


@triton.jit
def _prefetch_tile(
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


@triton.jit(do_not_specialize=["tokens"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_token_stride: tl.tensor,
    x_in_stride: tl.tensor,
    addend_token_stride: tl.tensor,
    addend_out_stride: tl.tensor,
    alpha: float,
    beta: float,
    in_features: tl.constexpr,
    out_features: tl.constexpr,
    out_stride: tl.constexpr,
    in_stride: tl.constexpr,
    use_matrix_units: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    depth: tl.constexpr,
    fold: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    across: tl.constexpr = (out_features + tile_channels - 1) // tile_channels
    channel_tile = tl.program_id(0) % across
    token = span(tl.program_id(0) // across, tile_tokens)
    channel = span(channel_tile, tile_channels)

    if dependent_launch:
        first = channel_tile.to(tl.int64) * tile_channels
        corner, channels_left = weight + first * out_stride, out_features - first
        if in_stride == 1:
            _prefetch_tile(corner, channels_left, in_features, tile_channels, depth, out_stride)
        elif out_stride == 1:
            _prefetch_tile(corner, in_features, channels_left, depth, tile_channels, in_stride)
        await_operands()

    x_rows = _Rows(x + token * x_token_stride, token < tokens, x_in_stride)
    weight_rows = _Rows(weight + channel * out_stride, channel < out_features, in_stride)
    if use_matrix_units:
        result = _on_matrix_units(x_rows, weight_rows, in_features, depth) * alpha
    else:
        result = _multiply_and_sum(x_rows, weight_rows, in_features, depth, fold) * alpha
    mask = (token < tokens)[:, None] & (channel < out_features)[None, :]
    if addend is not None:
        offsets = token[:, None] * addend_token_stride + channel[None, :] * addend_out_stride
        result += beta * tl.load(addend + offsets, mask, 0.0).to(tl.float32)
    offsets = token[:, None] * out_features + channel[None, :]
    tl.store(out + offsets, narrow(result, out.dtype.element_ty), mask)


def instantiate(attrs: LinearAttrs, variant: Variant, matrices: Mapping[str, Matrix]) -> Instance:
    x, weight, addend = matrices["x"], matrices["weight"], matrices.get("addend")
    if attrs.weight_axes == "in_out":
        weight = weight.transposed
    arguments = {
        "tokens": x.rows,
        "x_token_stride": x.row_stride,
        "x_in_stride": x.col_stride,
        "addend_token_stride": addend.row_stride if addend else 0,
        "addend_out_stride": addend.col_stride if addend else 0,
        "alpha": attrs.alpha,
        "beta": attrs.beta,
        "in_features": weight.cols,
        "out_features": weight.rows,
        "out_stride": weight.row_stride,
        "in_stride": weight.col_stride,
        "use_matrix_units": variant.kernel == "matrix_units",
    }
    return Instance(linear, variant, variant.grid(x.rows, weight.rows), arguments)
