"""The sums of a tile of a linear layer, or of a gate and an up projection at once."""

from typing import NamedTuple

import triton
import triton.language as tl

from opgraft.kernels.triton.common import dot, narrow_as, round_as


class Rows(NamedTuple):
    """A tile's rows of one operand, each running along the input channels."""

    starts: tl.tensor
    exist: tl.tensor
    stride: tl.tensor


@triton.jit
def load(rows: Rows, k: tl.tensor, end: tl.constexpr, eviction: tl.constexpr) -> tl.tensor:
    mask = rows.exist
    if tl.constexpr(end) % k.numel:
        mask &= k < end
    return tl.load(rows.starts + k.to(tl.int64) * rows.stride, mask, 0.0, eviction_policy=eviction)


@triton.jit
def with_new_axes(rows: Rows, axes: tl.constexpr) -> Rows:
    return Rows(tl.expand_dims(rows.starts, axes), tl.expand_dims(rows.exist, axes), rows.stride)


@triton.jit
def inverse_roots(
    x: Rows, epsilon: tl.tensor, norm: tl.constexpr, width: tl.constexpr, chunk: tl.constexpr
) -> tl.tensor:
    tokens = with_new_axes(x, 1)
    squares = tl.zeros((x.starts.numel, chunk), tl.float32)
    for start in range(0, width, chunk):
        values = load(tokens, start + tl.arange(0, chunk)[None, :], width, "").to(tl.float32)
        squares += values * values
    shifted = tl.sum(squares, 1) / width
    if epsilon is None:
        shifted += norm.epsilon
    else:
        shifted += tl.load(epsilon).to(tl.float32)
    return round_as(1.0 / tl.sqrt_rn(shifted), tl.constexpr(norm.round_root))


@triton.jit
def _activation(
    x: Rows,
    k: tl.tensor,
    end: tl.constexpr,
    roots: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    norm: tl.constexpr,
) -> tl.tensor:
    values = load(x, k, end, "")
    if norm is not None:
        normed = values.to(tl.float32) * roots
        if scale is not None:
            weight = tl.load(scale + k.to(tl.int64) * scale_stride, k < end, 0.0).to(tl.float32)
            if norm.one_plus_weight is not None:
                weight = round_as(weight + 1.0, tl.constexpr(norm.one_plus_weight))
            normed = round_as(normed, tl.constexpr(norm.round_normed)) * weight
        values = narrow_as(normed, tl.constexpr(norm.dtype))
    return values


@triton.jit
def multiply_and_sum(
    x: Rows,
    weight: Rows,
    second: Rows,
    roots: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    norm: tl.constexpr,
    in_features: tl.constexpr,
    depth: tl.constexpr,
    fold: tl.constexpr,
) -> tl.tuple:
    """Each step adds up `fold` neighbouring products at once, which saves registers."""
    sums = tl.zeros((x.starts.numel, weight.starts.numel, depth // fold), tl.float32)
    second_sums = sums
    # Both sides are loaded at the product's rank. Axes that were added after the load would send
    # them through shared memory, into another layout.
    tokens, roots = with_new_axes(x, (1, 2, 3)), tl.expand_dims(roots, (1, 2, 3))
    step = (tl.arange(0, depth // fold)[:, None] * fold + tl.arange(0, fold))[None, None, :, :]
    for start in range(0, in_features, depth):
        k = start + step
        w = load(with_new_axes(weight, (0, 2, 3)), k, in_features, "evict_first")
        if second is not None:
            u = load(with_new_axes(second, (0, 2, 3)), k, in_features, "evict_first")
        a = _activation(tokens, k, in_features, roots, scale, scale_stride, norm).to(tl.float32)
        sums += tl.sum(w.to(tl.float32) * a, 3)
        if second is not None:
            second_sums += tl.sum(u.to(tl.float32) * a, 3)
    return tl.sum(sums, 2), tl.sum(second_sums, 2)


@triton.jit
def on_matrix_units(
    x: Rows,
    weight: Rows,
    second: Rows,
    roots: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    norm: tl.constexpr,
    in_features: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tuple:
    sums = tl.zeros((weight.starts.numel, x.starts.numel), tl.float32)
    second_sums = sums
    tokens, roots = with_new_axes(x, 1), roots[:, None]
    for start in range(0, in_features, depth):
        k = start + tl.arange(0, depth)[None, :]
        w = load(with_new_axes(weight, 1), k, in_features, "evict_first")
        a = _activation(tokens, k, in_features, roots, scale, scale_stride, norm).T
        sums = dot(w, a, sums)
        if second is not None:
            u = load(with_new_axes(second, 1), k, in_features, "evict_first")
            second_sums = dot(u, a, second_sums)
    return sums.T, second_sums.T
