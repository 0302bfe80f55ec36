"""Nodes that an exporter or an optimiser has already fused are raised, and merge further."""

import numpy as np
import pytest
from onnx_graphs import BF16, assert_same_answers, model_of, normal, op_types, weight

X = {"x": normal(2, 3, 48) / 300}  # Small enough that the epsilon shows.
WEIGHTS = {"w": weight(48, 40), "scale": normal(48), "bias": normal(40)}


@pytest.mark.parametrize(
    ("norm", "opset"),
    [
        ("RMSNormalization(x, scale)", 23),
        ("RMSNormalization<axis = 2, epsilon = 1e-6>(x, scale)", 23),
        ("SimplifiedLayerNormalization(x, scale)", 17),
    ],
)
def test_a_norm_merges_into_its_layer(tmp_path, norm, opset):
    text = f"g (float[B, T, 48] x) => (float[B, T, 40] y) {{ n = {norm} y = MatMul(n, w) }}"
    model = model_of(text, opset=opset, **WEIGHTS)
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1, "linear": 1}, X)
    assert op_types(after) == ["Linear"]


def test_a_norm_over_several_axes_stays(tmp_path):
    text = "g (float[2, 3, 48] x) => (float[2, 3, 48] y) { y = RMSNormalization<axis = 1>(x, s) }"
    after, report = assert_same_answers(tmp_path, model_of(text, opset=23, s=normal(3, 48)), {}, X)
    assert op_types(after) == ["RMSNormalization"] and "at y" in str(report)
    assert "not the last alone" in str(report)


@pytest.mark.parametrize("bias", ["", ", bias"])
def test_the_skip_norm_keeps_its_sum(tmp_path, bias):
    text = f"""g (float[B, T, 48] x, float[B, T, 48] r) => (float[B, T, 48] y, float[B, T, 48] s) {{
        y, , , s = com.microsoft.SkipSimplifiedLayerNormalization(x, r, scale{bias}) }}"""
    model = model_of(text, scale=normal(48), bias=normal(48, seed=3) / 300)
    feeds = {**X, "r": normal(2, 3, 48, seed=2) / 300}
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds)
    assert op_types(after) == ["Add"] * bool(bias) + ["RmsNorm"]


@pytest.mark.parametrize(
    ("activation", "merges"),
    [
        ("com.microsoft.QuickGelu<alpha = 1.0>(p)", True),
        ("com.microsoft.FastGelu(p, bias)", True),
        ("com.microsoft.BiasGelu(p, bias)", True),
        ('Gelu<approximate = "tanh">(p)', True),
        ("com.microsoft.QuickGelu(p)", False),
    ],
)
def test_an_activation_merges_if_a_kernel_has_it(tmp_path, activation, merges):
    text = f"g (float[B, T, 48] x) => (float[B, T, 40] y) {{ p = MatMul(x, w) y = {activation} }}"
    model = model_of(text, opset=20, **WEIGHTS)
    after, _ = assert_same_answers(tmp_path, model, {"linear": 1}, {"x": normal(2, 3, 48)})
    assert op_types(after) == ["Linear"] + ["QuickGelu"] * (not merges)


def test_fused_matmuls_and_a_quick_gelu_are_a_gated_mlp(tmp_path):
    text = """g (float[B, T, 48] x) => (float[B, T, 40] y) {
        gate = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, w)
        up = com.microsoft.FusedMatMul<transB = 1>(x, v)
        open = com.microsoft.QuickGelu<alpha = 1.0>(gate)
        y = Mul(open, up) }"""
    model = model_of(text, w=weight(40, 48), v=weight(40, 48, seed=2))
    fused = {"linear": 2, "gated_mlp": 1}
    after, _ = assert_same_answers(tmp_path, model, fused, {"x": normal(2, 3, 48)})
    assert op_types(after) == ["GatedMlp"]


ROTATIONS = {
    "heads first": ("B, 4, T, 16", "RotaryEmbedding(x, cos, sin, ids)", 8),
    "flat and partial": (
        "B, T, 64",
        "RotaryEmbedding<num_heads = 4, rotary_embedding_dim = 8, interleaved = 1>"
        "(x, cos, sin, ids)",
        4,
    ),
    "contrib": ("B, T, 64", "com.microsoft.RotaryEmbedding(x, ids, cos, sin)", 8),
    "contrib, from an offset": (
        "B, 4, T, 16",
        "com.microsoft.RotaryEmbedding<num_heads = 4, rotary_embedding_dim = 8>(x, at, cos, sin)",
        4,
    ),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_both_rotary_embeddings(tmp_path, name):
    shape, node, pairs = ROTATIONS[name]
    text = f"""g (float[{shape}] x, int64[?, ?] ids, int64[1] at) => (float[{shape}] y) {{
        y = {node} }}"""
    model = model_of(text, opset=23, cos=normal(20, pairs), sin=normal(20, pairs, seed=1))
    feeds = {
        "x": normal(2, 4, 3, 16) if shape.endswith("16") else normal(2, 3, 64),
        "ids": np.array([[4, 0, 19], [7, 8, 9]]),
        "at": np.array([5]),
    }
    after, _ = assert_same_answers(tmp_path, model, {"rope": 1}, feeds)
    assert "RotaryEmbedding" not in op_types(after)


def test_quantised_nodes_stay_and_their_neighbours_fuse(tmp_path):
    text = """g (float[B, T, 48] x) => (float[B, T, 40] y) {
        n = RMSNormalization(x, scale)
        q, step, zero = DynamicQuantizeLinear(x)
        whole = MatMulInteger(q, int8, zero)
        real = Cast<to = 1>(whole)
        scaled = Mul(real, step)
        wide = DequantizeLinear(int8, unit)
        d = MatMul(n, wide)
        p = MatMul(x, w)
        y = Sum(scaled, d, p) }"""
    int8 = (normal(48, 40) * 20).astype(np.int8)
    model = model_of(text, opset=23, int8=int8, unit=np.array(1e-3, np.float32), **WEIGHTS)
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1, "linear": 1}, X)
    assert {"DynamicQuantizeLinear", "MatMulInteger", "DequantizeLinear"} <= set(op_types(after))
    assert [tensor for tensor in after.graph.initializer if tensor.name == "int8"] == [
        model.graph.initializer[0]
    ]


@pytest.mark.parametrize("standard_ops", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", BF16)])
def test_the_skip_norm_reads_its_sum_before_it_is_rounded(tmp_path, name, dtype, standard_ops):
    text = f"""g ({name}[B, T, 48] x, {name}[N, T, 48] r) => ({name}[B, T, 48] y) {{
        y = com.microsoft.SkipSimplifiedLayerNormalization(x, r, scale, bias) }}"""
    model = model_of(text, scale=normal(48, dtype=dtype), bias=normal(48, dtype=dtype, seed=3))
    feeds = {"x": (normal(2, 3, 48) * 999 + 40000).astype(dtype)}
    feeds["r"] = feeds["x"][:1]
    assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds, standard_ops=standard_ops)


@pytest.mark.parametrize(("activation", "fused"), [("Relu", {"linear": 1}), ("Softsign", {})])
def test_a_fused_gemm(tmp_path, activation, fused):
    text = f"""g (float[N, 48] x) => (float[N, 40] y) {{
        y = com.microsoft.FusedGemm<activation = "{activation}">(x, w, bias) }}"""
    _, report = assert_same_answers(
        tmp_path, model_of(text, **WEIGHTS), fused, {"x": normal(3, 48)}
    )
    assert fused or "cannot read a FusedGemm" in str(report)


def test_a_fused_convolution(tmp_path):
    text = """g (float[N, 48, 3, 5] x) => (float[N, 40, 3, 5] y) {
        y = com.microsoft.FusedConv<activation = "Relu">(x, w, bias) }"""
    model = model_of(text, w=weight(40, 48, 1, 1), bias=normal(40))
    assert_same_answers(tmp_path, model, {"pointwise_conv": 1}, {"x": normal(2, 48, 3, 5)})
