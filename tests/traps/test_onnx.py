"""tests/hosts/onnx/ has inputs with defaults, scopes and names, and tests/integrations/ files."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model, without_library
from exports import export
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


def test_every_kernel_of_the_library_at_odd_sizes_and_with_a_bad_row(tmp_path):
    def layers(x, w, v, b):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        turned = x * b + torch.cat([-x[..., 9:], x[..., :9]], -1) * -b
        return normed, turned, F.silu(x @ w) * (x @ v), F.conv1d(x.transpose(1, 2), w.T[..., None])

    model = Model(layers, w=torch.randn(18, 33), v=torch.randn(18, 33), b=torch.randn(18))
    path = export(model, [torch.randn(2, 3, 18)], tmp_path / "a.onnx", dynamo=False, dynamic=True)
    expect = {"rms_norm": 1, "rope": 1, "gated_mlp": 1, "pointwise_conv": 1}
    for shape in [(0, 3), (1, 1), (1, 9), (1, 24), (1, 25), (3, 45)]:
        x = normal(*shape, 18)
        x[:, 1:2, 4], x[:, 2:3, 5] = np.nan, np.inf
        assert assert_equivalent(path, x, expect=expect).launches == 4
