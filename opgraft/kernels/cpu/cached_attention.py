from __future__ import annotations

import math
from collections.abc import Mapping

from opgraft.declarations.decode_attention import CpuCachedAttention
from opgraft.declarations.views import Strided
from opgraft.ir.fused.cached_attention import CachedAttentionAttrs
from opgraft.ir.fused.decode_attention import SEEN, SWAPPED, hiding_bias
from opgraft.kernels.cpu import rope
from opgraft.kernels.cpu.instance import Argument, Call, Instance, Tensor, tensor

_CACHES = ("concat", "scatter", "lengths")
_CAUSAL = (None, "past", "length", "first")
_MASKS = ("exact", "broadcast", "prefix", None)
"""As cached_attention.h numbers them."""


def instantiate(
    attrs: CachedAttentionAttrs, kernel: CpuCachedAttention, tensors: Mapping[str, Strided]
) -> Instance:
    views, softmax = {name: _on_four_axes(view) for name, view in tensors.items()}, attrs.softmax

    def by_heads(name: str, heads: int, width: int, channel: int = 0) -> Call:
        view = tensors[name := name if name in tensors else "x"]
        if len(view.shape) == 3:
            view = Strided(
                view.dtype, (*view.shape[:2], heads, width), (*view.strides[:2], width, 1)
            )
        if len(tensors[name].shape) == 3 or (name, attrs.out) == ("out", "tokens"):
            view = Strided(
                view.dtype, *(tuple(part[axis] for axis in SWAPPED) for part in view[1:])
            )
        return Call(f"from_channel<{channel * attrs.packed}>", [Tensor(name, view)])

    def broadcasting(name: str) -> Call:
        return Call("broadcasting", [tensor(views, name)])

    rotations: list[Argument] = [None, None]
    if attrs.rope:
        tables = [*map(broadcasting, ("cos", "sin"))]
        rotations = [Call(f"rope<{own.dtype}, {own.start}>", tables) for own in attrs.rope.tensors]
    mask, biases = None, {True: 0.0, False: 0.0}
    if fill := attrs.fill:
        biases[fill.where] = -math.inf if fill.number is None else fill.number
    if attrs.mask:
        hidden = hiding_bias(attrs.dtype if fill else views["mask"].dtype)
        mask = Call("mask", [broadcasting("mask"), biases[True], biases[False], hidden, SEEN])
    others = ("sinks", "starts", "lengths", "total", "position_ids", "keys", "values")
    arguments: list[Argument] = [
        by_heads("x", attrs.heads, attrs.width),
        by_heads("key", attrs.groups, attrs.width, attrs.heads * attrs.width),
        by_heads(
            "value", attrs.groups, attrs.value_width, (attrs.heads + attrs.groups) * attrs.width
        ),
        *rotations,
        mask,
        *(tensor(views, name) for name in (*others, "new_keys", "new_values")),
        by_heads("out", attrs.heads, attrs.value_width),
        softmax.scale,
        softmax.cap,
    ]
    constants = {
        **{
            name: getattr(attrs, name)
            for name in ("heads", "groups", "width", "value_width", "window")
        },
        **{
            name: getattr(softmax, name)
            for name in ("empty_is_zero", "nan_is_zero", "lowest_hides")
        },
        "cache": _CACHES.index(attrs.cache),
        "causal": _CAUSAL.index(softmax.causal),
        "mask": _MASKS.index(attrs.mask),
        "capped": softmax.cap > 0,
        "sinks": bool(attrs.sinks),
        **(rope.constants(attrs.rope) if attrs.rope else {}),
    }
    return Instance("cached_attention.h", kernel, arguments, constants)


def _on_four_axes(view: Strided) -> Strided:
    missing = 4 - len(view.shape)
    strides = ((0,) * missing + view.strides)[:3]
    return Strided(view.dtype, (1,) * missing + view.shape, (*strides, 1))
