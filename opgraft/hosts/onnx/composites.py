"""Reads nodes that are already fused as the `core` ops that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.call import Call, Reader, require
from opgraft.hosts.onnx.readers import gemm, pointwise_conv, product
from opgraft.ir import core
from opgraft.ir.activations import Activation, activated, leaky
from opgraft.ir.fused.rope import Pairing, Rope, RopeAttrs, Rotated
from opgraft.ir.types import KERNEL_DTYPES, as_kernel_dtype, broadcasts_to, type_of


def _activation(name: Activation) -> Reader:
    def read(call: Call) -> SSAValue:
        x = call.build.add(call.tensor(0), call.tensor(1)) if call.has(1) else call.tensor(0)
        return activated(call.build, name, x)

    return read


def _gelu(call: Call) -> SSAValue:
    require((form := call.attribute("approximate", "none")) in ("none", "tanh"))
    name: Activation = "gelu_tanh" if form == "tanh" else "gelu"
    return activated(call.build, name, call.tensor(0))


def _swish(default_alpha: float) -> Reader:
    def read(call: Call) -> SSAValue:
        x, build = call.tensor(0), call.build
        scaled = build.mul(x, call.attribute("alpha", default_alpha))
        gate = build.mul(x, build.unary(core.Sigmoid, scaled))
        return build.mul(gate, call.tensor(1)) if call.has(1) else gate

    return read


def _hard_sigmoid(call: Call) -> SSAValue:
    build = call.build
    scaled = build.mul(call.tensor(0), call.attribute("alpha", 0.2))
    line = build.add(scaled, call.attribute("beta", 0.5))
    return build.binary(core.Min, build.binary(core.Max, line, 0), 1)


def _fused_matmul(call: Call) -> SSAValue:
    alpha = call.attribute("alpha", 1.0)
    require(alpha and not call.attribute("transBatchA") and not call.attribute("transBatchB"))
    transposes = call.attribute("transA"), call.attribute("transB")
    return product(call, transposes, scales=core.Scales(alpha))


def _then_relu(reader: Callable[[Call], SSAValue]) -> Reader:
    def read(call: Call) -> SSAValue:
        require(call.attribute("activation") == "Relu" and not call.has(3))
        return activated(call.build, "relu", reader(call))

    return read


def _normed(call: Call, x: SSAValue, default_epsilon: float, centred: bool = False) -> SSAValue:
    """In fp32, before any scale."""
    build, rank = call.build, type_of(x).rank
    require(rank and call.attribute("stash_type", 1) == 1 and type_of(x).dtype in KERNEL_DTYPES)
    x = build.cast(x, "fp32")
    axes = range(call.attribute("axis", -1) % rank, rank)
    x = build.binary(core.Sub, x, build.reduce(core.Mean, x, axes)) if centred else x
    mean = build.reduce(core.Mean, build.unary(core.Square, x), axes)
    total = build.add(mean, call.attribute("epsilon", default_epsilon))
    return build.mul(x, build.unary(core.Rsqrt, total))


def _rms_normalization(call: Call) -> SSAValue:
    normed, scale = _normed(call, call.tensor(0), 1e-5), call.tensor(1)
    return call.build.mul(call.build.cast(normed, type_of(scale).dtype), scale)


def _scaled_in_fp32(call: Call, normed: SSAValue, scale: int, has_bias: bool = False) -> SSAValue:
    """By that input. A bias is the next."""
    build = call.build
    result = build.mul(normed, build.cast(call.tensor(scale), "fp32"))
    if has_bias and call.has(scale + 1):
        result = build.add(result, build.cast(call.tensor(scale + 1), "fp32"))
    return build.cast(result, type_of(call.tensor(scale)).dtype)


def _layer_normalization(call: Call) -> list[SSAValue | None]:
    return [_scaled_in_fp32(call, _normed(call, call.tensor(0), 1e-5, True), 1, True), None, None]


def _simplified_norm(call: Call) -> list[SSAValue | None]:
    return [_scaled_in_fp32(call, _normed(call, call.tensor(0), 1e-5), 1), None]


def _skip_norm(centred: bool, call: Call) -> list[SSAValue | None]:
    """The norm reads the sum before it is rounded."""
    build, dtype = call.build, call.result.dtype
    require(dtype in KERNEL_DTYPES)
    places = (0, 1, 4 if centred else 3)
    x, skip, *bias = (build.cast(call.tensor(i), "fp32") for i in places if call.has(i))
    require(broadcasts_to(type_of(skip).shape, type_of(x).shape))
    # The bias goes first, where the linear layer before it can take it in.
    total = build.add(build.add(x, *bias) if bias else x, skip)
    normed = _scaled_in_fp32(call, _normed(call, total, 1e-12, centred), 2, centred)
    return [normed, None, None, build.cast(total, dtype)]


def _rotary_embedding(call: Call) -> SSAValue:
    caches = [call.input(1), call.input(2)]
    if call.has(3):
        caches = _rows_at(call, caches, call.input(3))
    return _rotated(call, caches, call.attribute("num_heads", 0))


def _contrib_rotary_embedding(call: Call) -> SSAValue:
    require(not call.attribute("is_packed_batching") and call.attribute("scale", 1.0) == 1)
    shape, ids, writer = type_of(call.tensor(0)).shape, call.input(1), call.writer
    if call.shapes.sizes_of(ids) in ([], [1]):
        # One id is the position of the first token.
        sizes, token_axis = writer.node("Shape", call.input(0)), writer.integers(len(shape) - 2)
        count = writer.node("Gather", sizes, token_axis)
        steps = writer.node("Range", writer.integers(0), count, writer.integers(1))
        ids = writer.node("Add", steps, ids)
    else:
        require(len(call.shapes.sizes_of(ids) or ()) == 2)
    heads, pairs = call.attribute("num_heads", 0), call.float_type(call.input(2)).shape[-1]
    if not call.attribute("rotary_embedding_dim"):
        require(isinstance(shape[-1], int) and isinstance(pairs, int) and pairs)
        heads = int(shape[-1]) // (2 * int(pairs))
    return _rotated(call, _rows_at(call, [call.input(2), call.input(3)], ids), heads)


def _rows_at(call: Call, caches: list[ir.Value], positions: ir.Value) -> list[ir.Value]:
    """Gather takes negative positions. Counted from each end, only those in the cache pass both."""
    writer, (cos, sin) = call.writer, caches
    from_the_end = writer.node("Sub", positions, writer.vector([(sin, 0)]))
    return [writer.node("Gather", cos, positions), writer.node("Gather", sin, from_the_end)]


def _rotated(call: Call, caches: list[ir.Value], heads: int) -> SSAValue:
    """x is [batch, heads, tokens, width] or [batch, tokens, heads * width]."""
    build, x = call.build, call.tensor(0)
    *leading, width = shape = type_of(x).shape
    require(isinstance(width, int) and len(shape) in (3, 4) and call.result.dtype in KERNEL_DTYPES)
    require(len(shape) == 4 or (heads > 0 and int(width) % heads == 0))
    if len(shape) == 3:
        x = build.reshape(x, (*leading, heads, width := int(width) // heads))
    pairs = (call.attribute("rotary_embedding_dim") or int(width)) // 2
    require(0 < 2 * pairs <= int(width))

    views = []
    for cache in caches:
        *rows, columns = call.float_type(cache).shape
        require(len(rows) in (1, 2) and columns == pairs)
        batch, tokens = (1, *rows)[-2:]
        axes = (batch, 1, tokens) if len(shape) == 4 else (batch, tokens, 1)
        require(broadcasts_to(axes, type_of(x).shape[:-1]))
        views.append(build.reshape(call.value(cache), (*axes, pairs)))
    pairing: Pairing = "interleaved" if call.attribute("interleaved") else "halves"
    attrs = RopeAttrs((Rotated(as_kernel_dtype(call.result.dtype)),), pairs, pairing, pairing)
    rope = Rope.from_operands(attrs, [x, *views])
    (result,) = rope.expand(build)
    rope.erase()
    return build.reshape(result, shape)


STANDARD: dict[str, Reader] = {
    "RMSNormalization": _rms_normalization,
    "RotaryEmbedding": _rotary_embedding,
}
COMPOSITES: dict[str, Reader] = {
    "Relu": _activation("relu"),
    "HardSwish": _activation("hardswish"),
    "HardSigmoid": _hard_sigmoid,
    "Gelu": _gelu,
    **dict.fromkeys(("Swish", "SwiGLU"), _swish(1.0)),
    "SimplifiedLayerNormalization": _simplified_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_skip_norm, False),
    "LayerNormalization": _layer_normalization,
    "com.microsoft.SkipLayerNormalization": partial(_skip_norm, True),
    "LeakyRelu": lambda call: leaky(call.build, call.tensor(0), call.attribute("alpha", 0.01)),
    "com.microsoft.RotaryEmbedding": _contrib_rotary_embedding,
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.FusedGemm": _then_relu(gemm),
    "com.microsoft.FusedConv": _then_relu(pointwise_conv),
    "com.microsoft.QuickGelu": _swish(1.702),
    "com.microsoft.FastGelu": _activation("gelu_tanh"),
    **dict.fromkeys(("com.microsoft.Gelu", "com.microsoft.BiasGelu"), _activation("gelu")),
}
