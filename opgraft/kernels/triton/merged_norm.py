"""The steps of an RMSNorm inside a linear layer or an attention. `norm` is its attributes."""

import triton
import triton.language as tl

from opgraft.kernels.triton.common import round_as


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
