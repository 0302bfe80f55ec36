from __future__ import annotations

from typing import NamedTuple, overload

from msgspec.structs import replace
from torch import Tensor

from opgraft.functional.call import call, dtype_of, epsilon, optional
from opgraft.ir.fused.norm import NormAttrs, RmsNorm
from opgraft.ir.types import KernelDType


class Norm(NamedTuple):
    """An RMSNorm for a linear layer to apply to its input. The fields are those of `rms_norm`."""

    weight: Tensor | None = None
    eps: float = 1e-6
    one_plus_weight: bool = False
    round_before_weight: bool = False


def norm_attrs(norm: Norm, dtype: KernelDType) -> NormAttrs:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a Norm, not {type(norm).__name__}")
    if norm.one_plus_weight and norm.weight is None:
        raise ValueError("one_plus_weight needs a weight")
    return NormAttrs(
        dtype,
        epsilon("eps", norm.eps),
        weight=norm.weight is not None,
        one_plus_weight="fp32" if norm.one_plus_weight else None,
        round_normed=dtype if norm.round_before_weight else "fp32",
    )


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: None = ...,
    one_plus_weight: bool = ...,
    round_before_weight: bool = ...,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = ...,
    eps: float = ...,
    *,
    residual: Tensor,
    one_plus_weight: bool = ...,
    round_before_weight: bool = ...,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    one_plus_weight: bool = False,
    round_before_weight: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Normalises the last axis. The result has the type of `x`, whatever that of `weight`.

    With a `residual` it normalises `x + residual`, and returns that sum too. Gemma scales by
    `one_plus_weight`; Llama rounds to the type of `x` before the weight.
    """
    dtype = dtype_of("x", x)
    attrs = norm_attrs(Norm(weight, eps, one_plus_weight, round_before_weight), dtype)
    attrs = replace(attrs, residual=None if residual is None else dtype)
    out, *total = call(
        RmsNorm, attrs, {"x": x} | optional({"residual": residual, "weight": weight})
    )
    return (out, total[0]) if total else out
