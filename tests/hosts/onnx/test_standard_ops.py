import contextlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_graphs import assert_same_answers, model_of, normal, op_types, rewritten, saved, weight

import opgraft

ROTATION = """g (float[B, 2, T, 8] x, float[T, {width}] angles) => (float[B, 2, T, 8] y) {{
    {table} cos = Cos(both) sin = Sin(both)
    low, high = Split<axis = -1>(x) minus = Neg(high) turned = Concat<axis = -1>(minus, low)
    a = Mul(x, cos) b = Mul(turned, sin) y = Add(a, b) }}"""
NORM = """g (float[N, 48] x) => (float[N, 40] y) {
    square = Mul(x, x) mean = ReduceMean<axes = [1]>(square) total = Add(mean, epsilon)
    root = Sqrt(total) n = Div(x, root) scaled = Mul(n, scale) p = MatMul(scaled, w)
    deep = Unsqueeze<axes = [2]>(p) shares = Softmax(deep) y = Squeeze<axes = [2]>(shares) }"""


def norm_and_layer():
    epsilon = np.array(0.25, np.float32)
    return model_of(NORM, opset=11, epsilon=epsilon, scale=normal(48), w=weight(48, 40))


@pytest.mark.parametrize(
    ("width", "table", "fused"),
    [(4, "both = Concat<axis = -1>(angles, angles)", 1), (8, "both = Identity(angles)", 0)],
)
def test_full_width_tables_must_be_seen_to_repeat(tmp_path, width, table, fused):
    model = model_of(ROTATION.format(width=width, table=table), opset=13)
    feeds = {"x": normal(3, 2, 5, 8), "angles": normal(5, width)}
    sites = {"rope": 1} if fused else {}
    after, report = assert_same_answers(tmp_path, model, sites, feeds, standard_ops=True)
    assert op_types(after).count("RotaryEmbedding") == fused
    assert fused or "one angle for each pair" in str(report)


def test_old_nodes_keep_their_meaning_in_opset_23(tmp_path):
    """Before opset 13, Softmax took all axes from the second on together."""
    model, feeds = norm_and_layer(), {"x": normal(3, 48)}
    options = {"standard_ops": True, "target": "h100"}
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds, **options)
    assert [(o.domain, o.version) for o in after.opset_import] == [("", 23)]
    assert {tensor.data_type for tensor in after.graph.initializer} == {onnx.TensorProto.FLOAT}


def test_a_file_with_our_nodes_loses_them(tmp_path):
    ours, _ = rewritten(saved(norm_and_layer(), tmp_path / "in.onnx"), {"rms_norm": 1, "linear": 1})
    model, feeds = onnx.load(ours), {"x": normal(3, 48)}
    after, _ = assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds, standard_ops=True)
    assert not after.functions and {node.domain for node in after.graph.node} == {""}


@pytest.mark.parametrize("shape", ["B, 2, T, 8", "B, T, 8"])
def test_no_tokens(tmp_path, shape):
    text = ROTATION.format(width=4, table="both = Concat<axis = -1>(angles, angles)")
    model = model_of(text.replace("B, 2, T, 8", shape), opset=13)
    feeds = {"x": normal(3, *[2] * ("2" in shape), 0, 8), "angles": normal(0, 4)}
    assert_same_answers(tmp_path, model, {"rope": 1}, feeds, standard_ops=True)


def test_a_function_keeps_its_meaning_for_each_caller(tmp_path):
    model = norm_and_layer()
    callers = model_of(
        """g (float[2, 3, 4] u, float[2, 3] v) => (float[2, 3, 4] a, float[2, 3] b) {
            a = local.Shares(u) b = local.Shares(v) }
        <domain: "local", opset_import: ["" : 11]> Shares (x) => (y) { y = Softmax(x) }""",
        opset=11,
    )
    del callers.opset_import[0]
    model.MergeFrom(callers)
    feeds = {"x": normal(3, 48), "u": normal(2, 3, 4), "v": normal(2, 3)}
    assert_same_answers(tmp_path, model, {"rms_norm": 1}, feeds, standard_ops=True)


@pytest.mark.parametrize("node", ["RandomNormalLike(x)", "Softsign(x)"])
def test_the_report_says_whether_the_new_opset_loads(tmp_path, node):
    model = norm_and_layer()
    model.graph.MergeFrom(model_of(f"g () => (float[N, 48] z) {{ z = {node} }}").graph)
    path, report = rewritten(saved(model, tmp_path / "in.onnx"), {"rms_norm": 1}, standard_ops=True)
    assert "from 11 to 23" in report.notes[0]
    warned = "will not load" in str(report)
    with pytest.raises(Exception, match=node[:-3]) if warned else contextlib.nullcontext():
        onnxruntime.InferenceSession(path)
    assert "has 1 such node already" in str(opgraft.explain(path, standard_ops=True))
