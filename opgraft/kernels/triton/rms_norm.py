"""`out = h * rsqrt(mean(h * h) + epsilon) * weight`, where `h = x + residual`."""

from collections.abc import Mapping

import triton
import triton.language as tl

from opgraft.declarations.problem import Sizes
from opgraft.declarations.rows import TritonNorm
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.rms_norm import RmsNormAttrs
from opgraft.kernels.triton.common import await_operands, narrow, round_as, round_to, span
from opgraft.kernels.triton.instance import Instance


@triton.jit
def _load_hidden(
    x: tl.tensor,
    residual: tl.tensor,
    sum: tl.tensor,
    x_offsets: tl.tensor,
    residual_offsets: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    hidden = tl.load(x + x_offsets, mask, 0.0).to(tl.float32)
    if residual is not None:
        hidden += tl.load(residual + residual_offsets, mask, 0.0).to(tl.float32)
        hidden = round_to(hidden, sum.dtype.element_ty)
    return hidden


@triton.jit(do_not_specialize=["tokens"])
def rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    sum: tl.tensor,
    tokens: tl.tensor,
    x_token_stride: tl.tensor,
    x_channel_stride: tl.tensor,
    residual_token_stride: tl.tensor,
    residual_channel_stride: tl.tensor,
    weight_stride: tl.tensor,
    fixed_epsilon: float,
    width: tl.constexpr,
    one_plus_weight: tl.constexpr,
    round_root: tl.constexpr,
    round_normed: tl.constexpr,
    tile_tokens: tl.constexpr,
    chunk: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    """A row of at most one `chunk` stays in registers. A longer one is read twice."""
    token = span(tl.program_id(0), tile_tokens)[:, None]
    x_row, residual_row = token * x_token_stride, token * residual_token_stride
    if dependent_launch:
        await_operands()

    hidden = tl.zeros((tile_tokens, chunk), tl.float32)
    squares = tl.zeros((tile_tokens, chunk), tl.float32)
    for start in range(0, width, chunk):
        channel = (start + tl.arange(0, chunk)).to(tl.int64)[None, :]
        hidden = _load_hidden(
            x,
            residual,
            sum,
            x_row + channel * x_channel_stride,
            residual_row + channel * residual_channel_stride,
            (token < tokens) & (channel < width),
        )
        squares += hidden * hidden

    shifted = tl.sum(squares, 1, keep_dims=True) / width
    shifted += fixed_epsilon if epsilon is None else tl.load(epsilon).to(tl.float32)
    root = round_as(1.0 / tl.sqrt_rn(shifted), round_root)

    for start in range(0, width, chunk):
        channel = (start + tl.arange(0, chunk)).to(tl.int64)[None, :]
        mask = (token < tokens) & (channel < width)
        if width > chunk:
            hidden = _load_hidden(
                x,
                residual,
                sum,
                x_row + channel * x_channel_stride,
                residual_row + channel * residual_channel_stride,
                mask,
            )
        normed = hidden * root
        if weight is not None:
            scale = tl.load(weight + channel * weight_stride, channel < width, 0.0).to(tl.float32)
            if one_plus_weight is not None:
                scale = round_as(scale + 1.0, one_plus_weight)
            normed = round_as(normed, round_normed) * scale
        tl.store(out + token * width + channel, narrow(normed, out.dtype.element_ty), mask)
        if residual is not None:
            tl.store(sum + token * width + channel, narrow(hidden, sum.dtype.element_ty), mask)


def instantiate(
    attrs: RmsNormAttrs, kernel: TritonNorm, matrices: Mapping[str, Matrix]
) -> list[Instance]:
    x, residual, weight = matrices["x"], matrices.get("residual"), matrices.get("weight")
    arguments = {
        "tokens": x.rows,
        "x_token_stride": x.row_stride,
        "x_channel_stride": x.col_stride,
        "residual_token_stride": residual.row_stride if residual else 0,
        "residual_channel_stride": residual.col_stride if residual else 0,
        "weight_stride": weight.col_stride if weight else 0,
        "fixed_epsilon": attrs.epsilon or 0.0,
        "width": x.cols,
        "one_plus_weight": attrs.one_plus_weight,
        "round_root": attrs.round_root,
        "round_normed": attrs.round_normed,
    }
    (launch,) = kernel.launches(Sizes.of(attrs, matrices, x.rows)).values()
    return [Instance(rms_norm, launch, {name: name for name in matrices}, arguments)]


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
