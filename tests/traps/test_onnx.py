"""tests/hosts/onnx/ has inputs with defaults, scopes and names, and tests/runtime/onnx/ files."""

import numpy as np
import pytest
from both_hosts import without_library
from onnx_graphs import model_of, normal, saved, weight

from opgraft.testing import assert_equivalent


def report_of(tmp_path, body, *inputs, expect, dtype="float", **options):
    model = model_of(f"g ({dtype}[4, 4, 48] x) => ({dtype}[] y) {{ {body} }}", **options)
    with without_library():
        return assert_equivalent(saved(model, tmp_path / "model.onnx"), *inputs, expect=expect)


NORM = """square = Mul(x, x) {mean} {epsilon}
    total = Add(mean, epsilon) root = Sqrt(total) y = Div(x, root)"""
EPSILON = "epsilon = Constant<value_float = 0.25>()"


@pytest.mark.parametrize(
    ("mean", "opset", "grafted"),
    [
        ("mean = ReduceMean<axes = [2]>(square)", 17, 1),
        ("mean = ReduceMean<axes = [1]>(square)", 17, 0),
        ("mean = ReduceMean(square)", 17, 0),
        ("a = Constant<value_ints = [-1]>() mean = ReduceMean(square, a)", 18, 1),
        ("a = Constant<value_ints = [1]>() mean = ReduceMean(square, a)", 18, 0),
        ("mean = ReduceMean(square)", 18, 0),
        ("mean = ReduceMean<noop_with_empty_axes = 1>(square)", 18, 0),
    ],
)
def test_axes_are_read_as_the_opset_gives_them(tmp_path, mean, opset, grafted):
    body = NORM.format(mean=mean, epsilon=EPSILON)
    report = report_of(tmp_path, body, expect={"rms_norm": grafted}, opset=opset)
    assert report.sites or "noop" in mean


@pytest.mark.parametrize(
    "epsilon",
    [
        "e = Constant<value = double {0.3}>() epsilon = Cast<to = 1>(e)",
        "e = Constant<value_int = 2>() epsilon = Cast<to = 1>(e)",
        "e = Constant<value_float = 0.3>() h = Cast<to = 10>(e) epsilon = Cast<to = 1>(h)",
    ],
    ids=["from float64", "from an integer", "rounded on its way"],
)
def test_a_constant_behind_a_cast_has_the_value_that_arrives(tmp_path, epsilon):
    body = NORM.format(mean="mean = ReduceMean<axes = [2]>(square)", epsilon=epsilon)
    assert report_of(tmp_path, body, expect={"rms_norm": 1}, opset=17).launches == 1


@pytest.mark.parametrize(
    "body",
    [
        "y = RMSNormalization(x, s)",
        "y = SimplifiedLayerNormalization(x, s)",
        "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, s)",
    ],
)
def test_an_omitted_epsilon_is_the_ops_own_default(tmp_path, body):
    x = normal(4, 4, 48) * 1e-6
    assert report_of(tmp_path, body, x, expect={"rms_norm": 1}, opset=23, s=normal(48)).fused


@pytest.mark.parametrize(("dtype", "stored"), [("double", np.float64), ("int32", np.int32)])
def test_no_node_is_written_in_a_type_that_the_library_lacks(tmp_path, dtype, stored):
    w = (weight(48, 40) * 50).astype(stored)
    assert not report_of(tmp_path, "y = MatMul(x, w)", expect={"linear": 0}, dtype=dtype, w=w).fused
