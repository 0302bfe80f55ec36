from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args, overload

import torch
from torch import Tensor

from opgraft.functional.call import call, dtype_of
from opgraft.ir.fused.rope import Pairing, Rope, RopeAttrs, Rotated
from opgraft.pipeline.options import require_known

Layout = Literal["halves", "interleaved", "interleaved_to_halves"]
Kind = Literal["default", "partial", "proportional"]

_PAIRINGS: dict[str, tuple[Pairing, Pairing]] = {
    "halves": ("halves", "halves"),
    "interleaved": ("interleaved", "interleaved"),
    "interleaved_to_halves": ("interleaved", "halves"),
}


@overload
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: Layout = ...,
    last: bool = ...,
    full_width: bool = ...,
) -> Tensor: ...
@overload
def rope(
    x: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    *,
    layout: Layout = ...,
    last: bool = ...,
    full_width: bool = ...,
) -> tuple[Tensor, ...]: ...
def rope(
    x: Tensor | Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    *,
    layout: Layout = "halves",
    last: bool = False,
    full_width: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Rotates the first channels of `x`, or the `last`. Pass `(query, key)` for one launch.

    The tables have a column for each rotated pair, or with `full_width` for each rotated channel.
    Their other axes broadcast against those of `x`.
    """
    require_known("layout", [layout], _PAIRINGS)
    several = isinstance(x, Sequence) and len(x) > 0
    named = {f"x[{index}]": part for index, part in enumerate(x)} if several else {"x": x}
    tensors: dict[str, Tensor] = {**named, "cos": cos, "sin": sin}  # type: ignore[dict-item]
    dtypes = {name: dtype_of(name, tensor) for name, tensor in tensors.items()}
    if scalar := next((name for name, tensor in tensors.items() if not tensor.ndim), None):
        raise ValueError(f"{scalar} has no axis of channels")
    columns = cos.shape[-1]
    if sin.shape[-1] != columns or not columns or (full_width and columns % 2):
        need = "the same even number" if full_width else "the same number"
        raise ValueError(
            f"cos has {columns} columns and sin {sin.shape[-1]}: they need {need}, above 0"
        )
    pairs = columns // 2 if full_width else columns
    starts = {name: max(tensors[name].shape[-1] - 2 * pairs, 0) if last else 0 for name in named}
    rotated = tuple(Rotated(dtypes[name], start) for name, start in starts.items())
    results = call(Rope, RopeAttrs(rotated, pairs, *_PAIRINGS[layout]), tensors)
    return tuple(results) if several else results[0]


def rope_tables(
    positions: Tensor,
    head_dim: int,
    *,
    kind: Kind = "default",
    rotary_dim: int | None = None,
    base: float = 10_000.0,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """`cos` and `sin` for `rope`, each [*positions.shape, pairs]. Angles are computed in fp32.

    `default` rotates the whole head, and `partial` `rotary_dim` channels of it. `proportional`
    (Gemma 4) pairs channels across the whole head and keeps its frequencies, but only the first
    `rotary_dim / 2` pairs turn.
    """
    require_known("kind", [kind], get_args(Kind))
    if not isinstance(positions, Tensor):
        raise TypeError(f"positions must be a tensor, not {type(positions).__name__}")
    if not isinstance(head_dim, int) or head_dim <= 0 or (head_dim % 2 and kind != "partial"):
        raise ValueError(f"head_dim must be even and positive, not {head_dim!r}")
    if kind == "default" and rotary_dim not in (None, head_dim):
        raise ValueError("rotary_dim is not head_dim: say whether kind is partial or proportional")
    turning = head_dim if kind == "default" else rotary_dim
    if not isinstance(turning, int) or turning % 2 or not 0 < turning <= head_dim:
        raise ValueError(f"rotary_dim must be even and from 2 to {head_dim}, not {rotary_dim!r}")
    if not isinstance(base, int | float) or not base > 0:
        raise ValueError(f"base must be positive, not {base!r}")
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point torch type, not {dtype!r}")
    width = turning if kind == "partial" else head_dim
    channels = torch.arange(0, width, 2, dtype=torch.float32, device=positions.device)
    frequencies = torch.where(channels < turning, 1 / base ** (channels / width), 0)
    angles = positions[..., None].float() * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)
