"""Where quantised layers and cached attentions go wrong, each with its right value."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_graphs import model_of, normal, saved, with_and_without_library
from onnx_llms import (
    DYNAMIC,
    error_of,
    fed,
    gqa,
    gqa_inputs,
    grafted,
    layer_results,
    nbits,
    nbits_node,
    one_layer,
    packed,
)

import opgraft
from opgraft.kernels.cpu.instance import HEADERS
from opgraft.runtime.onnxruntime import library

ONE = {"decode_attention": 1}


def of_codes(codes, level=0, tokens=1, names="ws", **more):
    parts = {"w": packed(np.reshape(codes, (1, 1, 32)), 4), "s": np.ones((1, 1), "f"), **more}
    return one_layer(f"y = {nbits_node('x', names, 1, 32, level=level)}", parts, 1, 32, tokens)


def test_the_byte_0x1f_in_matmul_nbits(tmp_path):
    for ours in layer_results(
        tmp_path, of_codes([15, 1, *[8] * 30], tokens=2), np.eye(2, 32, dtype="f")
    )[0]:
        assert ours.tolist() == [[7], [-7]]


@pytest.mark.parametrize(
    ("dtype", "values"), [(ml_dtypes.uint4, [15, 1]), (ml_dtypes.int4, [-1, 1])]
)
def test_the_byte_0x1f_as_a_tensor_of_nibbles(tmp_path, dtype, values):
    parts = {"w": np.array([values, [0, 0]]).astype(dtype), "s": np.array(1, "f")}
    model = one_layer("d = DequantizeLinear(w, s) y = MatMul(x, d)", parts, 2, 2, 1)
    assert model.graph.initializer[0].raw_data == b"\x1f\x00"
    assert layer_results(tmp_path, model, np.eye(1, 2, dtype="f"))[0][0].tolist() == [values]


def test_an_activation_is_rounded_only_where_the_file_allows_it(tmp_path):
    x, codes = np.array([[1000, *[1] * 31]], "f"), [8, *[9] * 31]
    assert [own.item() for own in layer_results(tmp_path, of_codes(codes), x)[0]] == [31, 31]
    grafted(tmp_path, of_codes(codes, level=4), {"linear": 1}, verify=True, inputs={"x": x})


@pytest.mark.parametrize(
    "how", [dict(k=96, zero="packed"), dict(k=40, level=4), dict(k=512, block=512)]
)
def test_blocks_that_are_odd_short_or_long(tmp_path, how):
    (model, weight), x = nbits(n=3, tokens=2, **how), normal(2, how["k"])
    x[1] = np.nan  # What a read past the first row would find.
    ((ours, _),) = layer_results(tmp_path, model, x)
    assert (
        error_of(ours[0], weight @ x[0]) < (0.02 if "level" in how else 2e-6)
        and np.isnan(ours[1]).all()
    )


def test_a_group_index_is_left(tmp_path):
    model = of_codes([9] * 32, names="wszg", z=np.ones((1, 1), "u1"), g=np.zeros(32, "i"))
    (site,) = opgraft.explain(saved(model, tmp_path / "a.onnx"), policy="always").sites
    assert not site.fused and "g_idx" in site.reason


def test_dynamic_quantisation_has_one_scale_and_ties_go_to_even(tmp_path):
    parts = {"w": np.eye(3, dtype="i1"), "s": np.array(1, "f"), "z": np.array(0, "i1")}
    rows = [[[1, 2.5, 255], [0, 0, 0]], [[1, 2.5, 0], [1020, 0, 0]], [[0] * 3] * 2]
    results = layer_results(
        tmp_path, one_layer(DYNAMIC["plain"], parts, 3, 3, 2), *np.array(rows, "f")
    )
    for both, first in zip(results, ([1, 2, 255], [0, 4, 0], [0, 0, 0]), strict=True):
        assert [own[0].tolist() for own in both] == [first, first]


def test_a_mask_that_only_gives_lengths_stays_so(tmp_path):
    text = """g (float[B, S, 24] x, int64[B, T] mask,
        float[B, 1, P, D] keys, float[B, 1, P, D] values)
        => (float[B, S, 8] y, float[B, 1, T, D] new_keys, float[B, 1, T, D] new_values) {
        sums = ReduceSum(mask, one) less = Sub(sums, one) lasts = Cast<to=6>(less)
        sizes = Shape<start=1>(mask) total = Cast<to=6>(sizes)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            x, , , keys, values, lasts, total) }"""
    path, x = (
        grafted(tmp_path, model_of(text, one=np.array([1])), ONE, verify=True),
        np.zeros((1, 3, 24), "f"),
    )
    x[0, :, 16] = 1, 2, 6
    feeds = {"x": x, "mask": np.array([[0, 1, 1]])} | dict.fromkeys(
        ("keys", "values"), np.zeros((1, 1, 0, 8), "f")
    )
    for y, *_ in with_and_without_library(path, feeds)[0]:
        assert y[0, :, 0].tolist() == [1, 1.5, 1.5]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """The source and its rewrite."""
    folder, inputs = tmp_path_factory.mktemp("windowed"), gqa_inputs(1, 64, [41, 3], 41, pairs=16)
    inputs["lasts"] = inputs["lasts"][:, None]
    model = gqa(inputs, local_window_size=50)
    return folder / "model.onnx", grafted(folder, model, ONE), fed(model, inputs)


def test_a_shared_buffer_is_written_in_place_and_its_stale_rows_are_not_read(windowed):
    source, path, feeds = windowed
    expected, session = (
        onnxruntime.InferenceSession(source).run(None, feeds),
        opgraft.inference_session(path),
    )
    feeds, binding = {name: array.copy() for name, array in feeds.items()}, session.io_binding()
    for name in ("keys", "values"):
        feeds[name][0, :, 40:] = feeds[name][1, :, 2:] = np.nan
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in feeds.items()}
    binding.bind_output("y")
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"new_{name}", value) if name in ("keys", "values") else None
    session.run_with_iobinding(binding)
    assert error_of(binding.get_outputs()[0].numpy(), expected[0]) < 2e-6
    for cache, theirs in zip((feeds["keys"], feeds["values"]), expected[1:], strict=True):
        assert np.isnan(cache[0, :, 41:]).all() and np.isnan(cache[1, :, 3:]).all()
        assert error_of(np.nan_to_num(cache), theirs) < 2e-6


@pytest.mark.parametrize(("last", "total"), [(-1, 41), (64, 41), (69, 70), (2**31 - 1, 41)])
def test_a_length_outside_the_cache_is_an_error(windowed, last, total):
    _, path, feeds = windowed
    lengths = {"lasts": np.array([[3], [last]], "i"), "total": np.array(total, "i")}
    with pytest.raises(Exception, match="out of range"):
        opgraft.inference_session(path).run(None, feeds | lengths)


@pytest.mark.parametrize(
    ("body", "mean"),
    [
        (
            "k = Concat<axis=2>(ks, q) v = Concat<axis=2>(vs, three) "
            "y = Attention<is_causal=1>(q, k, v)",
            1,
        ),
        ("y, k, v = Attention<is_causal=1>(q, q, three, , ks, vs)", 2),
        (
            "k = TensorScatter(ks, q, one) v = TensorScatter(vs, two, one) "
            "y = Attention<is_causal=1>(q, k, v, , , , length)",
            1.5,
        ),
    ],
)
def test_where_a_causal_query_stands(tmp_path, body, mean):
    numbers = {name: np.full((1, 1, 1, 4), n, "f") for name, n in (("two", 2), ("three", 3))}
    text = f"""g (float[1, 1, 1, 4] q, float[1, 1, 2, 4] ks, float[1, 1, 2, 4] vs)
        => (float[1, 1, 1, 4] y, float[1, 1, L, 4] k, float[1, 1, L, 4] v) {{ {body} }}"""
    path = grafted(
        tmp_path, model_of(text, opset=24, one=np.array([1]), length=np.array([2]), **numbers), ONE
    )
    values = np.repeat(np.array([1, 2], "f"), 4).reshape(1, 1, 2, 4)
    for y, *_ in with_and_without_library(
        path, {"q": 0 * numbers["two"], "ks": 0 * values, "vs": values}
    )[0]:
        assert y.ravel().tolist() == [mean] * 4


def test_experts_stay_onnxruntimes_own(tmp_path):
    text = """g (float[T, 16] x, float[T, 2] logits) => (float[T, 16] y) {
        y = com.microsoft.QMoE<k=1, normalize_routing_weights=0>(x, logits, w, s, , w, s) }"""
    model = model_of(text, w=np.ones((2, 16, 8), "u1"), s=np.ones((2, 16), "f"))
    assert onnx.load(grafted(tmp_path, model, {})).graph.node == model.graph.node


def with_planted(monkeypatch, old, new):
    build = library.build_object

    def planted(source, features):
        source = source.replace(
            '#include "int8.h"', (HEADERS / "int8.h").read_text().replace("#pragma once", "")
        )
        return build(source.replace(old, new), features)

    monkeypatch.setattr(library, "build_object", planted)


@pytest.mark.parametrize(
    "fault",
    [("plane(codes, plane)", "plane(codes, 1 - plane)"), ("int64_t zero = 8", "int64_t zero = 7")],
)
def test_verify_catches_a_wrong_nibble_order_or_zero_point(tmp_path, monkeypatch, fault):
    path = grafted(tmp_path, nbits(k=576, level=4, tokens=1)[0], {"linear": 1})
    with_planted(monkeypatch, *fault)
    verdict = opgraft.testing.verify(tmp_path / "model.onnx", path)
    assert verdict.outcome == "differ" and "linear" in str(verdict)


def test_verify_catches_a_window_that_is_one_too_long(windowed, monkeypatch):
    assert opgraft.testing.verify(*windowed[:2]).equivalent
    with_planted(monkeypatch, "window = 50", "window = 51")
    verdict = opgraft.testing.verify(*windowed[:2])
    assert verdict.outcome == "differ" and "decode_attention" in str(verdict)
