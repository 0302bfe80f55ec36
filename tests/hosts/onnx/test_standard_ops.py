import numpy as np
import onnx
import pytest
from onnx_graphs import assert_same_answers, model_of, normal, op_types, rewritten, saved, weight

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
