"""The tensors of a decode attention, as both families of kernels see them."""

from __future__ import annotations

from collections.abc import Mapping

from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.kernels.strided import Strided


def on_four_axes(attrs: DecodeAttentionAttrs, tensors: Mapping[str, Strided]) -> dict[str, Strided]:
    """Batch, heads, tokens and one more. An axis that broadcasts has a stride of 0."""

    def view(name: str, tensor: Strided) -> Strided:
        missing = 4 - len(tensor.shape)
        shape, strides = (1,) * missing + tensor.shape, (0,) * missing + tensor.strides
        if name in ("keys", "values"):
            shape, strides = attrs.heads_first(shape), attrs.heads_first(strides)
        steps = tuple(step * (size != 1) for size, step in zip(shape, strides, strict=True))
        return Strided(tensor.dtype, shape, steps)

    return {name: view(name, tensor) for name, tensor in tensors.items()}
