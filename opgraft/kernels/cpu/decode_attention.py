from __future__ import annotations

import math
from collections.abc import Mapping

from opgraft.declarations.decode_attention import CpuAttention
from opgraft.declarations.views import Matrix, Strided, on_four_axes
from opgraft.ir.fused.decode_attention import SEEN, DecodeAttentionAttrs
from opgraft.kernels.cpu import rope
from opgraft.kernels.cpu.instance import Argument, Call, Instance, tensor
from opgraft.kernels.cpu.rms_norm import norm


def instantiate(
    attrs: DecodeAttentionAttrs, kernel: CpuAttention, tensors: Mapping[str, Strided]
) -> Instance:
    views, softmax = on_four_axes(attrs, tensors), attrs.softmax
    rows = {name: Matrix(v.dtype, 1, v.shape[-1], 0, v.strides[-1]) for name, v in views.items()}

    def projected(which: int, name: str) -> Call | None:
        if name not in attrs.projections:
            return None
        scaling, rotation = attrs.projections[name], None
        if attrs.rope and name != "value":
            rotated = attrs.rope.tensors[which]
            cos_sin = [tensor(views, "cos"), tensor(views, "sin")]
            rotation = Call(f"rope<{rotated.dtype}, {rotated.start}>", cos_sin)
        normalising = norm(scaling, rows, f"{name}_norm_") if scaling else None
        return Call("projected", [tensor(views, name), normalising, rotation])

    arguments: list[Argument] = [
        *(projected(which, name) for which, name in enumerate(("x", "key", "value"))),
        tensor(views, "position"),
        _mask(attrs, views),
        *(tensor(views, name) for name in ("sinks", "keys", "values", "out")),
        Call(f"scores<{int(bool(softmax.cap))}>", [softmax.scale, softmax.cap]),
    ]
    constants = {
        "width": views["keys"].shape[-1],
        "value_width": views["values"].shape[-1],
        "consecutive": int(attrs.consecutive),
        "wraps": int(attrs.wraps),
        "empty_is_zero": int(softmax.empty_is_zero),
        "norms_span_heads": int(attrs.norms_span_heads),
        "nan_is_zero": 0,
        **(rope.constants(attrs.rope) if attrs.rope else {}),
    }
    return Instance("decode_attention.h", kernel, arguments, constants)


def _mask(attrs: DecodeAttentionAttrs, views: Mapping[str, Strided]) -> Call:
    if not attrs.masked:
        return Call("no_mask", [])
    biases = {True: 0.0, False: 0.0}
    if fill := attrs.fill:
        biases[fill.where] = -math.inf if fill.number is None else fill.number
    hidden = attrs.hidden(views["mask"].dtype)
    return Call("mask", [tensor(views, "mask"), biases[True], biases[False], hidden, SEEN])
