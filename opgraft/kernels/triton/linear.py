"""`out = alpha * (x @ weight) + beta * addend`, for few tokens.

The weight's sizes and strides are compile-time constants. The token count is not.
"""

from collections.abc import Mapping

import triton
import triton.language as tl

from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.matrix import Matrix
from opgraft.kernels.triton.common import INTERPRETED, await_operands, narrow, prefetch, span
from opgraft.kernels.triton.instance import Instance


@triton.jit
def _prefetch_weights(
    first_row: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    tile_rows: tl.constexpr,
    tile_cols: tl.constexpr,
    row_stride: tl.constexpr,
) -> None:
    """Prefetch a tile whose columns touch in memory, clamped to the `rows` x `cols` that exist."""
    step: tl.constexpr = min(tile_cols, 1024 // first_row.dtype.element_ty.primitive_bitwidth)
    row = tl.minimum(tl.arange(0, tile_rows), rows - 1).to(tl.int64)
    col = tl.minimum(tl.arange(0, tile_cols // step) * step, cols - 1)
    prefetch(first_row + row[:, None] * row_stride + col[None, :])


@triton.jit(do_not_specialize=["tokens"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    tokens: int,
    x_token_stride: int,
    x_in_stride: int,
    addend_token_stride: int,
    addend_out_stride: int,
    alpha: float,
    beta: float,
    in_features: tl.constexpr,
    out_features: tl.constexpr,
    weight_out_stride: tl.constexpr,
    weight_in_stride: tl.constexpr,
    use_matrix_units: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_channels: tl.constexpr,
    depth: tl.constexpr,
    prefetch_depth: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    across: tl.constexpr = (out_features + tile_channels - 1) // tile_channels
    channel_tile = tl.program_id(0) % across
    token = span(tl.program_id(0) // across, tile_tokens)
    channel = span(channel_tile, tile_channels)

    if dependent_launch:
        if prefetch_depth:
            first = channel_tile.to(tl.int64) * tile_channels
            corner, left = weight + first * weight_out_stride, out_features - first
            if weight_in_stride == 1:
                _prefetch_weights(
                    corner, left, in_features, tile_channels, prefetch_depth, weight_out_stride
                )
            elif weight_out_stride == 1:
                _prefetch_weights(
                    corner, in_features, left, prefetch_depth, tile_channels, weight_in_stride
                )
        await_operands()

    if use_matrix_units:
        sums = tl.zeros((tile_channels, tile_tokens), tl.float32)
    else:
        products = tl.zeros((tile_tokens, tile_channels, depth), tl.float32)

    for start in range(0, in_features, depth):
        k = (start + tl.arange(0, depth)).to(tl.int64)
        w_mask = (channel < out_features)[:, None]
        x_mask = (token < tokens)[:, None]
        if in_features % depth:
            w_mask &= (k < in_features)[None, :]
            x_mask &= (k < in_features)[None, :]
        w_offsets = channel[:, None] * weight_out_stride + k[None, :] * weight_in_stride
        w = tl.load(weight + w_offsets, w_mask, 0.0, eviction_policy="evict_first")
        a = tl.load(x + token[:, None] * x_token_stride + k[None, :] * x_in_stride, x_mask, 0.0)
        if not use_matrix_units:
            products += w.to(tl.float32)[None, :, :] * a.to(tl.float32)[:, None, :]
        elif INTERPRETED or w.dtype != a.dtype or w.dtype == tl.float32:
            # The default for fp32 would be tf32; the interpreter cannot multiply bf16.
            sums = tl.dot(w.to(tl.float32), a.to(tl.float32).T, sums, input_precision="ieee")
        else:
            sums = tl.dot(w, a.T, sums)

    if use_matrix_units:  # noqa: SIM108 (each name exists in one case only)
        result = sums.T * alpha
    else:
        result = tl.sum(products, 2) * alpha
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
        "weight_out_stride": weight.row_stride,
        "weight_in_stride": weight.col_stride,
        "use_matrix_units": variant.kernel == "matrix_units",
    }
    return Instance(linear, variant, variant.grid(x.rows, weight.rows), arguments)
