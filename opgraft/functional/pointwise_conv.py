from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from opgraft.functional.call import activation_steps, call, dtype_of, epsilon, optional
from opgraft.ir.activations import Activation
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs


class BatchNorm(NamedTuple):
    """In the order of the arguments of `torch.nn.functional.batch_norm`."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5


def pointwise_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    *,
    batch_norm: BatchNorm | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """`activation(batch_norm(conv(x)) + residual)`, in the type and memory format of `x`.

    `x` is [batch, in, *pixels], and `weight` [out, in, 1] or [out, in, 1, 1].
    """
    dtype, axes = dtype_of("x", x), max(x.ndim - 2, 0)
    strides = tuple(stride) if isinstance(stride, Sequence) else (stride,) * axes
    if len(strides) != axes or not all(isinstance(step, int) and step > 0 for step in strides):
        raise ValueError(f"stride must be one positive integer or {axes} of them, not {stride!r}")
    pixels = x[tuple(slice(None, None, step) for step in (1, 1, *strides)[: x.ndim])]

    normalising = _steps(batch_norm) if batch_norm is not None else {}
    steps = [step for step, _ in normalising.values()]
    steps[-1:] = [replace(step, dtype=dtype) for step in steps[-1:]]
    steps += [] if residual is None else [Step("add", dtype)]
    attrs = PointwiseConvAttrs(
        dtype, bias is not None, (*steps, *activation_steps(activation, dtype))
    )
    operands = {"x": pixels, "weight": weight} | optional({"bias": bias})
    operands |= {f"batch_norm.{name}": tensor for name, (_, tensor) in normalising.items()}
    return call(PointwiseConv, attrs, operands | optional({"residual": residual}))[0]


def _steps(norm: BatchNorm) -> dict[str, tuple[Step, Tensor]]:
    if not isinstance(norm, BatchNorm):
        raise TypeError(f"batch_norm must be a BatchNorm, not {type(norm).__name__}")
    steps = {
        "running_mean": (Step("sub", "fp32"), norm.running_mean),
        "running_var": (
            Step("over_root", "fp32", epsilon("batch_norm.eps", norm.eps)),
            norm.running_var,
        ),
    }
    if norm.weight is not None:
        steps["weight"] = Step("mul", "fp32"), norm.weight
    if norm.bias is not None:
        steps["bias"] = Step("add", "fp32"), norm.bias
    return steps
