"""Ops at the sizes of real models, on the meta device. Each is (kind, attrs, tensors)."""

import attention_cases
import torch
from expert_cases import Case
from launching import one_layer

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir import core
from opgraft.ir.fused.decode_attention import DecodeAttention, DecodeAttentionAttrs
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.linear import (
    GatedMlp,
    GatedMlpAttrs,
    Layer,
    Linear,
    LinearAttrs,
    Router,
    RouterAttrs,
)
from opgraft.ir.fused.norm import NormAttrs, RmsNorm
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs
from opgraft.ir.fused.rope import Rope, RopeAttrs, Rotated
from opgraft.ir.fused.routed_experts import RoutedExperts
from opgraft.ir.fused.routing import GroupLimit, Routing, RoutingAttrs, RoutingStep


def meta(dtype, *shape):
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="meta")


def linear():
    for dtype, tokens, axes in [
        ("bf16", 1, "out_in"),
        ("bf16", 4, "out_in"),
        ("bf16", 300, "out_in"),
        ("fp16", 4, "in_out"),
        ("fp32", 1, "in_out"),
        ("fp32", 4, "out_in"),
    ]:
        weight = meta(dtype, 6144, 4096) if axes == "out_in" else meta(dtype, 4096, 6144)
        tensors = [meta(dtype, tokens, 4096), weight, meta(dtype, 6144)]
        yield Linear, one_layer(dtype, axes, addend=True), tensors
    yield Linear, one_layer("fp32", "out_in"), [meta("bf16", 3, 7), meta("fp32", 5, 7)]
    yield Linear, one_layer("bf16", "out_in"), [meta("bf16", 3, 4096), meta("bf16", 6144, 4096)]
    yield Linear, one_layer("bf16", "out_in"), [meta("bf16", 8, 8192), meta("bf16", 2048, 8192)]


def merged():
    norm = NormAttrs("bf16", 1e-6, weight=True, one_plus_weight="fp32", round_normed="bf16")
    plain = Layer("bf16", "out_in")
    for tokens, activation in ((1, "silu"), (8, "gelu"), (128, "gelu_tanh")):
        x, scale, weight = meta("bf16", tokens, 2048), meta("fp32", 2048), meta("bf16", 512, 2048)
        yield Linear, LinearAttrs((plain,) * 3, norm), [x, scale, weight, weight, weight]
        gate = Layer("bf16", "out_in", epilogue=(Step(activation, "bf16"),))
        yield GatedMlp, GatedMlpAttrs((gate, plain), norm, dtype="bf16"), [x, scale, weight, weight]
        adding = one_layer("bf16", "out_in", epilogue=(Step("add", "bf16"),))
        yield Linear, adding, [x, weight, meta("bf16", tokens, 512)]


def crowded():
    """A weight that is turned around, and a norm's operands that are staged beside one."""
    yield Linear, one_layer("fp32", "in_out"), [meta("fp32", 1, 16384), meta("fp32", 16384, 256)]
    attrs = LinearAttrs((Layer("fp16", "in_out"),), NormAttrs("fp16", 1e-6, weight=True))
    yield Linear, attrs, [meta("fp16", 8, 14336), meta("fp16", 14336), meta("fp16", 14336, 4096)]
    for dtype, tokens in [("bf16", 32), ("fp32", 16)]:
        after_a_layer = NormAttrs(dtype, 1e-6, epilogue=(Step("add", dtype),))
        attrs = LinearAttrs((Layer("bf16", "out_in"),), NormAttrs("bf16", 1e-6), after_a_layer)
        yield Linear, attrs, [*[meta(dtype, tokens, 8192)] * 2, meta("bf16", 2048, 8192)]


def rms_norm():
    for width in (100, 4096, 50000):
        attrs = NormAttrs("bf16", 1e-6, "bf16", True, "fp32", round_normed="bf16")
        rows = meta("bf16", 5, width)
        yield RmsNorm, attrs, [rows, rows, meta("fp32", width)]
    yield RmsNorm, NormAttrs("fp16"), [meta("fp16", 5, 64), meta("fp32", 1)]


def rope():
    query, key = meta("bf16", 2, 700, 8, 128).transpose(1, 2), meta("bf16", 1, 1, 700, 64)
    for pairing, columns in (("halves", 64), ("interleaved", 32)):
        attrs = RopeAttrs((Rotated("bf16", 32), Rotated("fp32")), 32, pairing, pairing)
        yield Rope, attrs, [query, key, *[meta("bf16", 700, columns)] * 2]
    yield Rope, RopeAttrs((Rotated("bf16"),), 1), [meta("bf16", 2), *[meta("fp32", 1)] * 2]


def router():
    layers = (Layer("fp32", "out_in", addend=True),)
    for x, stored, tokens in [
        ("bf16", "fp32", 16),
        ("bf16", "fp32", 16384),
        ("bf16", "bf16", 256),
        ("fp16", "fp32", 16384),
    ]:
        tensors = [meta(x, tokens, 4096), meta(stored, 192, 4096), meta("fp32", 192)]
        yield Router, RouterAttrs(layers), tensors
    tensors = [meta("bf16", 4096, 4096), *tensors[1:], *[meta("bf16", 4096, 192)] * 2]
    yield Router, RouterAttrs(layers, presplit=True), tensors


def decode_attention():
    for dtype, batch, tokens, length, width in [
        ("bf16", 1, 1, 4096, 128),
        ("fp32", 64, 5, 900, 256),
    ]:
        norm, rope = NormAttrs(dtype, 1e-6, weight=True), RopeAttrs((Rotated(dtype),) * 2, 32)
        attrs = DecodeAttentionAttrs(
            dtype,
            core.Softmax(0.1, has_sinks=batch == 1),
            True,
            core.Filling(False),
            True,
            False,
            rope,
            norm,
            norm,
        )
        query, new = (meta(dtype, batch, heads, tokens, width) for heads in (32, 8))
        scale, table = meta(dtype, width), meta(dtype, tokens, 64)
        mask, cache = meta("bool", batch, 1, tokens, length), meta(dtype, batch, 8, length, width)
        tensors = [query, scale, new, scale, new, meta("int64"), mask]
        tensors += [*[meta(dtype, 32)] * (batch == 1), table, table, cache, cache]
        yield DecodeAttention, attrs, tensors
    norm = NormAttrs("bf16", 1e-6, weight=True)
    norms = dict.fromkeys(["query_norm", "key_norm", "value_norm"], norm)
    for case in [
        attention_cases.Case(tokens=3, cap=50.0, by_row=True, norms_span_heads=True, **norms),
        attention_cases.Case(writes=False, mask=None, length=1500, query_norm=norm),
    ]:
        yield case.kind, case.attrs, [tensor.to("meta") for tensor in case.operands("cpu").values()]


def pointwise_conv():
    kinds = ("sub", "over_root", "mul", "add", "add", "hardswish")
    steps = tuple(Step(kind, "fp32") for kind in kinds)
    for dtype, layout in (("fp16", torch.channels_last), ("fp32", torch.contiguous_format)):
        x = meta(dtype, 8, 256, 56, 56).contiguous(memory_format=layout)
        tensors = [x, meta(dtype, 256, 256, 1, 1), *[meta("fp32", 256)] * 5, x]
        yield PointwiseConv, PointwiseConvAttrs(dtype, True, steps), tensors


def routing():
    steps = RoutingStep("normalise", "fp32", 1e-20, 1e-9), RoutingStep("scale_each", "bf16")
    limit, sigmoid = GroupLimit(core.Groups(8), 4, 2, "fp32"), RoutingStep("sigmoid", "fp32")
    attrs = RoutingAttrs(8, "bf16", (sigmoid,), "fp32", limit, weighting=steps)
    yield Routing, attrs, [meta("fp32", 3, 256), meta("fp32", 256), meta("bf16", 256)]
    yield Routing, RoutingAttrs(6, "fp32", (RoutingStep("softmax", "fp32"),)), [meta("bf16", 1, 60)]


def routed_experts():
    for case in [
        Case(1, 2048, 768, 128, 8, norm=True),
        Case(4, 2048, 1408, 64, 6, outside="clamp"),
        Case(1, 2880, 2880, 32, 4, layout="in_out", bias=True, interleaved=True, clamps=True),
        Case(3, 4096, 14336, 8, 2),
        Case(1, 2048, 768, 128, 8, codes="fp8"),
        Case(16, 2048, 768, 128, 8, codes="int4"),
    ]:
        yield RoutedExperts, *case.made(meta_only=True)
