"""A node means what it means to onnxruntime, also with unusual attributes, casts and operands."""

import collections
import contextlib
import itertools
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from inferred_sizes import assert_inferred_sizes_are_real
from onnx_graphs import (
    assert_close,
    assert_same_answers,
    model_of,
    normal,
    rewritten,
    run,
    saved,
    unoptimised,
    weight,
)

import opgraft
from opgraft.verify.onnx import sessions

ROTARY = {
    "": "RotaryEmbedding<{}>(x, cos, sin, ids)",
    "contrib": "com.microsoft.RotaryEmbedding<{}>(x, ids, cos, sin)",
}


def rotary(domain, attributes="interleaved = 0", ids="1, 3", pairs=4):
    text = f"""g (float[1, 2, 3, 8] x, int64[{ids}] ids) => (float[1, 2, 3, 8] y) {{
        y = {ROTARY[domain].format(attributes)} }}"""
    return model_of(text, opset=23, cos=normal(6, pairs), sin=normal(6, pairs, seed=1))


@pytest.mark.parametrize(
    ("domain", "ids"),
    [*itertools.product(ROTARY, ([[-1, 0, 1]], [[0, 1, 6]])), ("contrib", [-1]), ("contrib", [4])],
    ids=str,
)
def test_a_position_outside_the_table_is_an_error(tmp_path, domain, ids):
    feeds = {"x": normal(1, 2, 3, 8), "ids": np.array(ids)}
    model = rotary(domain, ids=", ".join(map(str, feeds["ids"].shape)))
    path, _ = rewritten(source := saved(model, tmp_path / "model.onnx"), {"rope": 1})
    for session in (unoptimised(source), unoptimised(path), opgraft.inference_session(path)):
        run(session, {**feeds, "ids": np.zeros_like(feeds["ids"])})
        with pytest.raises(Exception, match=r"out of (range|data bounds)|exceeds cos/sin"):
            run(session, feeds)


@pytest.mark.parametrize("domain", ROTARY)
def test_any_attributes_and_positions_give_onnxruntimes_result_or_its_error(tmp_path, domain):
    def outcome(path, feeds):
        with contextlib.suppress(*sessions.ERRORS):
            return run(unoptimised(path), feeds)

    choices, seen = random.Random(0), collections.Counter()
    for _ in range(40):
        flag, width = choices.choice([0, 0, 1, 1, 2, -1]), choices.choice([0, 4, 8])
        attributes = f"interleaved = {flag}, rotary_embedding_dim = {width}, num_heads = 2"
        source = saved(rotary(domain, attributes, pairs=width // 2 or 4), tmp_path / "model.onnx")
        report = opgraft.rewrite(source, tmp_path / "fast.onnx")
        feeds = {"x": normal(1, 2, 3, 8), "ids": np.array([choices.choices(range(-1, 7), k=3)])}
        ours, theirs = outcome(tmp_path / "fast.onnx", feeds), outcome(source, feeds)
        assert (ours is None) == (theirs is None) and bool(report.fused) == (flag in (0, 1))
        assert_close(ours or [], theirs or [])
        seen[report.launches, theirs is None] += 1
    assert len(seen) == 4


@pytest.mark.parametrize("domain", ROTARY)
def test_the_check_of_positions_is_no_part_that_inputs_must_reach(tmp_path, domain):
    source = saved(rotary(domain), tmp_path / "model.onnx")
    assert opgraft.rewrite(source, tmp_path / "fast.onnx", verify=True).fused == {"rope": 1}


@pytest.mark.parametrize("domain", ROTARY)
def test_a_flag_of_2_leaves_the_node(tmp_path, domain):
    feeds = {"x": normal(1, 2, 3, 8), "ids": np.array([[1, 2, 5]])}
    _, report = assert_same_answers(tmp_path, rotary(domain, "interleaved = 2"), {}, feeds)
    assert "cannot read a RotaryEmbedding with these" in str(report)


def test_an_attribute_that_no_reader_knows_leaves_the_node(tmp_path):
    text = "g (float[2, 48] x) => (float[2, 40] y) { y = MatMul<later = 1>(x, w) }"
    report = opgraft.explain(saved(model_of(text, w=weight(48, 40)), tmp_path / "model.onnx"))
    assert not report.fused and "cannot read a MatMul" in str(report)


def scaled_by(number, *casts):
    steps = " ".join(f"s{i + 1} = Cast<to = {to}>(s{i})" for i, to in enumerate((*casts, 1)))
    text = f"""g (float[1, 64] x) => (float[1, 32] y) {{
        {steps} t = MatMul(x, w) y = Mul(t, s{len(casts) + 1}) }}"""
    return model_of(text, opset=24, s0=np.array(number), w=np.ones((64, 32), np.float32))


@pytest.mark.parametrize(
    ("number", "to", "scale"),
    [
        (2**32 + 3, onnx.TensorProto.INT32, 3),
        (np.float32(2.5), onnx.TensorProto.FLOAT8E8M0, 4),
        (np.float32(1000), onnx.TensorProto.FLOAT8E4M3FN, 448),
        (np.float32(2.7), onnx.TensorProto.INT64, 2),
        (7, onnx.TensorProto.BOOL, 1),
    ],
)
def test_a_constant_is_cast_as_onnxruntime_casts_it(tmp_path, number, to, scale):
    feeds, expected = {"x": np.ones((1, 64), np.float32)}, np.full((1, 32), 64 * scale, np.float32)
    model = scaled_by(number, to)
    assert_same_answers(tmp_path, model, {"linear": 1}, feeds, reference=lambda _: [expected])


def test_so_is_any_chain_of_casts(tmp_path):
    choices, feeds = random.Random(0), {"x": np.ones((1, 64), np.float32)}
    names = "INT8 UINT8 INT16 INT32 INT64 UINT32 BOOL DOUBLE FLOAT FLOAT8E5M2 BFLOAT16".split()  # noqa: SIM905
    for _ in range(40):
        number = choices.choice([2**32 + 3, -3, 300, 2**24 + 1, np.float32(2.5), 0.1, 77.7])
        casts = [getattr(onnx.TensorProto, name) for name in choices.sample(names, 2)]
        source = saved(scaled_by(number, *casts), tmp_path / "model.onnx")
        assert opgraft.rewrite(source, tmp_path / "fast.onnx").fused == {"linear": 1}
        assert_close(*(run(unoptimised(path), feeds) for path in (tmp_path / "fast.onnx", source)))


def test_a_clip_with_one_bound_still_stops_an_infinity(tmp_path):
    text = "g (float[1, 48] x) => (float[1, 40] y) { t = MatMul(x, w) y = Clip(t, zero) }"
    model = model_of(text, w=np.ones((48, 40), np.float32), zero=np.float32(0))
    path, _ = rewritten(saved(model, tmp_path / "model.onnx"), {"linear": 1})
    (y,) = run(opgraft.inference_session(path), {"x": np.full((1, 48), np.inf, np.float32)})
    assert (y == np.finfo(np.float32).max).all()


X = normal(2, 3, 16)
CONTRIB = {
    "MultiHeadAttention<num_heads = 2>(x, x, v)": {"v": normal(2, 3, 8)},
    "Attention<num_heads = 2>(x, w, b)": {"w": normal(16, 24), "b": normal(24)},
    'GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, "", "", ends, total)': {
        "ends": np.array([2, 2], np.int32),
        "total": np.array(3, np.int32),
    },
    "SkipLayerNormalization(x, x, g)": {"g": normal(16)},
    "MatMulNBits<K = 16, N = 5, bits = 4, block_size = 16>(x, q, s)": {
        "q": np.ones((5, 1, 8), np.uint8),
        "s": normal(5),
    },
    "DynamicQuantizeMatMul(x, q, s)": {"q": np.ones((16, 5), np.uint8), "s": normal(1)},
    "GatherBlockQuantized<block_size = 16>(q, ids, s)": {
        "q": np.ones((9, 8), np.uint8),
        "ids": np.ones((2, 3), np.int64),
        "s": normal(9, 1),
    },
    'EmbedLayerNormalization(ids, "", t, t, "", g, g)': {
        "ids": np.ones((2, 3), np.int32),
        "t": normal(9, 16),
        "g": normal(16),
    },
}


@pytest.mark.parametrize("call", CONTRIB, ids=lambda call: call.split("<")[0].split("(")[0])
def test_a_layer_after_one_of_onnxruntimes_own_ops_is_grafted(tmp_path, call):
    results = "h, k, c" if "Query" in call else "h, m" if "Embed" in call else "h"
    text = f"g (float[B, T, 16] x) => (float[?, ?, ?] h) {{ {results} = com.microsoft.{call} }}"
    model = model_of(text, **CONTRIB[call])
    assert assert_inferred_sizes_are_real(model, {"x": X}) is not None
    (h,) = run(onnxruntime.InferenceSession(model.SerializeToString()), {"x": X})
    text = text.replace("] h) {", "] y) {").replace(" }", " y = MatMul(h, layer) }")
    model = model_of(text, layer=weight(h.shape[-1], 8), **CONTRIB[call])
    layer = opgraft.explain(saved(model, tmp_path / "model.onnx")).sites[-1]
    assert layer.fused and layer.problem.endswith(f"@ fp32[{h.shape[-1]}, 8]")
