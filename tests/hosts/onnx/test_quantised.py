"""Each spelling of a quantised layer, against its float64 product and against onnxruntime."""

import contextlib
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from both_hosts import without_library
from onnx_graphs import normal, op_types, saved, stored_bytes
from onnx_llms import (
    DYNAMIC,
    as_uint8,
    dynamic,
    error_of,
    grafted,
    layer_results,
    nbits,
    nbits_node,
    nbits_parts,
    one_layer,
    qdq,
)
from zoo_quantised import ONNX

import opgraft

slow = pytest.mark.exhaustive
ROUNDING = 0.29 * 4 / 127
"""Of an activation within four deviations of 0, rounded to int8."""
LAYERS = [
    (nbits, {}, 1),
    (nbits, dict(k=160, zero="packed", n=33), 3),
    (nbits, dict(k=600, bits=2, block=16, zero="flat"), 30),
    (nbits, dict(k=200, bits=8, block=128, zero="packed", dtype=np.float16), 14),
    (nbits, dict(k=576, level=4), 1),
    (nbits, dict(k=200, level=4, bits=2, block=64, zero="float"), 3),
    (nbits, dict(k=600, level=4, block=16, zero="packed", n=70), 140),
    (nbits, dict(k=72, level=4, bits=8), 7),
    (qdq, dict(zero=True), 1),
    (qdq, dict(codes="uint4", block=0, out_in=True, k=50), 9),
    (qdq, dict(codes="int8", block=None, zero=True), 9),
    (dynamic, dict(k=70), 2),
    (dynamic, dict(k=530, codes="uint8", by_channel=True, n=33), 300),
]
EVERY_LAYER = [
    *((build, how) for build, how, _ in LAYERS),
    *(
        (nbits, dict(k=1100, n=35, bits=bits, block=block, zero=zero, level=level))
        for (bits, block, zero), level in itertools.product(
            [
                (2, 32, None),
                (2, 256, "packed"),
                (4, 16, None),
                (4, 128, "packed"),
                (4, 512, "float"),
                (8, 16, "flat"),
                (8, 64, None),
            ],
            (0, 4),
        )
    ),
    (nbits, dict(level=4, dtype=np.float16)),
    (qdq, dict(codes="int4", block=64, k=320, zero=True, n=33)),
    (qdq, dict(codes="int4", block=None)),
    (qdq, dict(codes="uint8", block=32, zero=True, out_in=True)),
    (dynamic, dict(k=3, n=2)),
]


def check(folder, build, how, counts, target="host"):
    model, weight = build(**how, tokens=counts[0] if len(counts) == 1 else "T")
    xs = [normal(n, weight.shape[1], dtype=how.get("dtype", np.float32)) for n in counts]
    allowed = ROUNDING if how.get("level") else 1e-3 if "dtype" in how else 2e-6
    source = onnxruntime.InferenceSession(model.SerializeToString())
    for x, (ours, *body) in zip(xs, layer_results(folder, model, *xs, target=target), strict=True):
        assert (
            error_of(ours, (as_uint8(x) if build is dynamic else x.astype(float)) @ weight.T)
            <= allowed
        )
        assert all(error_of(own, source.run(None, {"x": x})[0]) <= 2e-6 for own in body)


@pytest.mark.parametrize(("build", "how", "tokens"), LAYERS)
def test_each_kernel(tmp_path, build, how, tokens):
    check(tmp_path, build, how, [tokens])


def test_a_transposed_weight_has_the_perm_that_onnxruntime_1_30_needs(tmp_path):
    (function,) = onnx.load(
        grafted(tmp_path, qdq(block=0, out_in=True)[0], {"linear": 1})
    ).functions
    (transpose,) = (node for node in function.node if node.op_type == "Transpose")
    assert onnx.helper.get_node_attr_value(transpose, "perm") == [1, 0]


@pytest.mark.parametrize(("build", "how", "tokens"), [LAYERS[at] for at in (4, 6, 12)])
def test_integers_in_narrower_vectors(tmp_path, build, how, tokens):
    check(tmp_path, build, how, [tokens], "x86-avx2")


def test_a_loop_that_gcc_12_takes_for_one_without_effect(tmp_path):
    check(tmp_path, *LAYERS[12][:2], [1, 3], "generic-cpu")


@slow
@pytest.mark.parametrize("target", ["host", "x86-avx2", "generic-cpu"])
@pytest.mark.parametrize(("build", "how"), EVERY_LAYER)
def test_each_format_at_any_token_count(tmp_path, build, how, target):
    check(tmp_path, build, how, [1, 3, 4, 5, 13, 270], target)


@pytest.mark.parametrize("spelling", DYNAMIC)
def test_each_spelling_of_dynamic_int8_is_verified(tmp_path, spelling):
    with without_library():
        grafted(tmp_path, dynamic(spelling=spelling)[0], {"linear": 1}, verify=True)


def test_a_bias_inside_the_node_is_verified(tmp_path):
    parts = nbits_parts(40, 96)[0]
    node = nbits_node("x", [*parts, '""', '""', "b"], 40, 96)
    with without_library():
        model = one_layer(f"y = {node}", parts | {"b": normal(40)}, 40, 96)
        grafted(tmp_path, model, {"linear": 1}, verify=True)


def test_qdq_in_an_opset_that_has_no_axis(tmp_path):
    parts = {"w": np.arange(-128, 128, dtype="i1").reshape(8, 32), "s": np.array(0.1, "f")}
    model = one_layer("d = DequantizeLinear(w, s) y = Gemm<transB=1>(x, d)", parts, 8, 32, opset=11)
    with without_library():
        grafted(tmp_path, model, {"linear": 1}, verify=True)


def block_of(level, joined):
    """A norm, a gated MLP and a residual. `joined` has gate and up in one weight."""
    sizes = {"gate": (96 if joined else 48, 64), "up": (48, 64), "down": (64, 48)}
    parts = {
        f"{name}_{key}": array
        for seed, (name, size) in enumerate(sizes.items())
        for key, array in nbits_parts(*size, seed=seed)[0].items()
    }

    def layer(name, x):
        return nbits_node(x, [f"{name}_w", f"{name}_s"], *sizes[name], level=level)

    halves = f"both = {layer('gate', 'h')} a, b = Split<axis=-1, num_outputs=2>(both)"
    apart = f"a = {layer('gate', 'h')} b = {layer('up', 'h')}"
    parts = {name: a for name, a in parts.items() if not (joined and name.startswith("up"))}
    body = f"""h = RMSNormalization(x, gamma) {halves if joined else apart}
        t = Sigmoid(a) u = Mul(a, t) m = Mul(u, b) d = {layer("down", "m")} y = Add(x, d)"""
    return one_layer(body, parts | {"gamma": normal(64)}, 64, 64, tokens=6, opset=23)


@pytest.mark.parametrize(
    ("level", "joined"),
    [(4, True), pytest.param(0, False, marks=slow), pytest.param(0, True, marks=slow)],
)
def test_neighbours_merge_as_for_dense_weights(tmp_path, level, joined):
    fused = {"linear": 3 - joined, "rms_norm": 1, "gated_mlp": 1}
    path = grafted(tmp_path, block_of(level, joined), fused, verify=True)
    assert op_types(onnx.load(path)) == ["GatedMlp", "Linear"]


@pytest.mark.parametrize(
    ("build", "kept"),
    [(nbits, "MatMulNBits"), (qdq, "MatMulNBits"), (dynamic, "DynamicQuantizeMatMul")],
)
def test_stock_onnxruntime_runs_the_node_that_it_ran_before(tmp_path, build, kept):
    model, options = build()[0], onnxruntime.SessionOptions()
    path = grafted(tmp_path, model, {"linear": 1})
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "as run.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    assert op_types(onnx.load(options.optimized_model_filepath)) == [kept]
    assert stored_bytes(onnx.load(path)) == stored_bytes(model)


def changed(model, **attributes):
    model.graph.node[0].attribute.extend(
        onnx.helper.make_attribute(*pair) for pair in attributes.items()
    )
    return model


def with_fed_scales():
    model = nbits()[0]
    model.graph.input.append(onnx.helper.make_tensor_value_info("s", 1, [40, 3]))
    return model


def of_int8(body, **more):
    parts = {"w": np.ones((32, 8), "i1"), "s": np.float32(0.1), "z": np.int8(0), **more}
    return one_layer(body, {name: np.asarray(a) for name, a in parts.items()}, 8, 32)


LEFT = {
    "MatMulNBits, and its codes are packed for CUDA": lambda: changed(
        nbits()[0], weight_prepacked=1
    ),
    "MatMulNBits, and its scale can be fed": with_fed_scales,
    "DequantizeLinear, and its blocks have 24 codes": lambda: qdq(block=24)[0],
    "DequantizeLinear, and its rows do not end on a byte": lambda: qdq(k=33)[0],
    "DequantizeLinear, and its scales are not for each output": lambda: of_int8(
        "d = DequantizeLinear<axis=0>(w, each) y = MatMul(x, d)", each=np.ones(32, "f")
    ),
    "DequantizeLinear, and its activation has a stored scale": lambda: of_int8(
        "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) "
        "d = DequantizeLinear(w, s) y = MatMul(a, d)"
    ),
    "MatMulInteger, and its activation is not the result": lambda: of_int8(
        "q = QuantizeLinear(x, s, z) i = MatMulInteger(q, w) "
        "f = Cast<to=1>(i) m = Mul(s, s) y = Mul(f, m)"
    ),
    "MatMulBnb4, and opgraft has no ONNX kernel": lambda: one_layer(
        "y = com.microsoft.MatMulBnb4<K=32, N=8, block_size=64, quant_type=1>(x, w, s)",
        {"w": np.ones(128, "u1"), "s": np.ones(4, "f")},
        8,
        32,
    ),
}


@pytest.mark.parametrize("because", LEFT)
def test_a_format_that_is_not_taken_is_named(tmp_path, because):
    (site,) = opgraft.explain(saved(LEFT[because](), tmp_path / "a.onnx"), policy="always").sites
    assert not site.fused and f"its weight is quantised for {because}" in site.reason


@pytest.mark.parametrize(("target", "fused"), [("x86-avx2", {"linear": 1}), ("arm-neon", {})])
def test_the_default_policy_needs_a_target_on_which_it_gains(tmp_path, target, fused):
    assert (
        opgraft.explain(saved(nbits(level=4)[0], tmp_path / "a.onnx"), target=target).fused == fused
    )
    (site,) = opgraft.explain(saved(dynamic()[0], tmp_path / "b.onnx"), target=target).sites
    assert not site.fused and "int8 dot product" in site.reason


@pytest.mark.parametrize(
    ("how", "fused"),
    [({}, True), (dict(k=1024), False), (dict(codes="int8"), False), (dict(out_in=True), True)],
)
def test_qdq_is_left_where_onnxruntimes_integers_are_faster(tmp_path, how, fused):
    (site,) = opgraft.explain(saved(qdq(**how)[0], tmp_path / "a.onnx"), target="x86-avx2").sites
    assert site.fused == fused and fused != ("rounds x to 8 bits for it" in site.reason)


def test_a_weight_that_is_left_is_not_stored_twice(tmp_path):
    model = dynamic()[0]
    assert (
        onnx.load(grafted(tmp_path, model, {}, disable=["linear"])).graph.initializer
        == model.graph.initializer
    )


@pytest.mark.parametrize("library", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("name", ONNX)
def test_each_entry_of_the_zoo_is_grafted_and_right(tmp_path, name, library):
    if name in ("genai_fp32", "genai_int4", "genai_int4_qwen3") and not library:
        pytest.skip("the builder is slow, and the run with our library has it")
    source, path = ONNX[name].build(tmp_path), tmp_path / "fast.onnx"
    with contextlib.nullcontext() if library else without_library():
        report = opgraft.rewrite(source, path, policy="always", verify=True)
    assert (
        sum(s.fused and s.pattern == "linear" and "quantised" in s.problem for s in report.sites)
        == ONNX[name].linears
    )
    assert report.fused["gated_mlp"] == 2 and report.fused.get("decode_attention", 0) == 2 * (
        "genai" in name
    )
    assert all(site.fused for site in report.sites), str(report)
    assert stored_bytes(onnx.load(path)) <= stored_bytes(onnx.load(source))
