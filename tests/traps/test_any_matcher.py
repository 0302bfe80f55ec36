import onnx
import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model, assert_left, judged, on_each_host
from onnx_graphs import model_of, normal, op_types, rewritten, saved, weight

import opgraft
from opgraft.hosts.fx.host import FxHost
from opgraft.integrations.torch_compile.graphs import call_once
from opgraft.integrations.torch_compile.whole_matmuls import trace_for
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.targets.detect import resolve_target


def root(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin


def model(function, dtype=torch.float32):
    weights = {"w": torch.randn(24, 24) / 4, "v": torch.randn(24, 24) / 4, "b": torch.randn(24)}
    return Model(function, **{name: tensor.to(dtype) for name, tensor in weights.items()})


def rows():
    return torch.randn(2, 5, 24)


SECOND_USERS = {
    "a norm's root": (lambda x, w, v, b: (x * (r := root(x)) * b, r), {"rms_norm": 1}),
    "a normed value": (
        lambda x, w, v, b: ((n := x * root(x)) @ w, n),
        {"rms_norm": 1, "linear": 1},
    ),
    "a product before its bias": (lambda x, w, v, b: ((p := x @ w) + b, p), {"linear": 1}),
    "a sum before its activation": (lambda x, w, v, b: (F.silu(p := x @ w), -p), {"linear": 1}),
    "a gate": (lambda x, w, v, b: (F.silu(g := x @ w) * (x @ v), g), {"linear": 2}),
    "a term of a rotation": (lambda x, w, v, b: (rotated(x, b, b + 1), x * b), {"rope": 1}),
}


@on_each_host
@pytest.mark.parametrize("case", SECOND_USERS)
def test_an_inner_value_with_a_second_user_survives(host, case):
    function, expect = SECOND_USERS[case]
    judged(host, model(function), rows(), expect=expect)


def test_a_surviving_onnx_value_keeps_its_name_and_repeats_no_matmul(tmp_path):
    text = """g (float[3, 48] x) => (float[3, 40] y, float[3, 40] product) {
        product = MatMul(x, w) sum = Add(product, b) y = Relu(sum) }"""
    source = saved(model_of(text, w=weight(48, 40), b=normal(40)), tmp_path / "model.onnx")
    path, _ = rewritten(source, {"linear": 1})
    assert op_types(onnx.load(path)) == ["Linear", "Add", "Relu"]


SWAPPED = {
    "a root over its tensor": (
        lambda x, w, v, b: (x.pow(2).mean(-1, True) + 1e-6).sqrt() / x,
        "before it divides",
    ),
    "a mean from epsilon": (
        lambda x, w, v, b: x * torch.rsqrt(9 - x.pow(2).mean(-1, True)),
        "passes through core.sub",
    ),
    "a count over a sum": (
        lambda x, w, v, b: x * torch.rsqrt(24 / x.pow(2).sum(-1, True) + 1e-6),
        "on its way to the root",
    ),
}


@on_each_host
@pytest.mark.parametrize("case", SWAPPED)
def test_swapped_operands_are_no_norm(host, case):
    function, reason = SWAPPED[case]
    assert_left(host, model(function), rows(), pattern="rms_norm", because=reason)


ORDERS = {
    "a product from its bias": (lambda x, w, v, b: b - x @ w, {"linear": 1}),
    "a bias from its product": (lambda x, w, v, b: x @ w - b, {"linear": 1}),
    "a constant over a product": (lambda x, w, v, b: 2 / (x @ w + 20), {"linear": 1}),
    "up over its gate": (lambda x, w, v, b: (x @ v) / F.silu(x @ w + 20), {"linear": 2}),
    "a commuted bias": (lambda x, w, v, b: b + 0.5 * (x @ w), {"linear": 1}),
    "a commuted norm": (lambda x, w, v, b: b * (root(x) * x), {"rms_norm": 1}),
    "a commuted rotation": (
        lambda x, w, v, b: (b + 1) * torch.cat([-x[..., 12:], x[..., :12]], -1) + b * x,
        {"rope": 1},
    ),
}


@on_each_host
@pytest.mark.parametrize("case", ORDERS)
def test_order_matters_only_where_an_op_does_not_commute(host, case):
    function, expect = ORDERS[case]
    judged(host, model(function), rows(), expect=expect)


DEPENDENT = {
    "a sibling's addend": (lambda x, w, v, b: (p := x @ w, x @ v + p.tanh()), {"linear": 2}),
    "an adapter": (lambda x, w, v, b: x @ w + (x @ v) @ w, {"linear": 3}),
    "a norm's weight": (
        lambda x, w, v, b: (h := x + x.tanh()) * root(h) * h.mean((0, 1)),
        {"rms_norm": 1},
    ),
    "a key's table": (
        lambda x, w, v, b: (q := rotated(x, b, -b), rotated(x.tanh(), q, -b)),
        {"rope": 2},
    ),
}


@on_each_host
@pytest.mark.parametrize("case", DEPENDENT)
def test_an_operand_that_needs_a_part_of_the_match_forms_no_cycle(host, case):
    function, expect = DEPENDENT[case]
    judged(host, model(function), rows(), expect=expect)


def overlapping(x, w, v, b):
    """Each neighbour could take the scale, the sum and the product."""
    hidden = (x @ w) * b + x @ v
    normed = hidden * root(hidden) * b
    return F.silu(normed @ w) * (normed @ v) + hidden


@on_each_host
def test_overlapping_matches_take_each_node_once(host):
    judged(host, model(overlapping), rows(), expect={"linear": 4, "rms_norm": 1, "gated_mlp": 1})


def test_a_second_run_on_an_fx_graph_changes_nothing():
    """Every ONNX test asserts the same of its file."""
    runs = []

    def twice(graph, inputs, **_):
        for _ in range(2):
            host = FxHost(graph.graph, device_type="cpu", cuda_graphs=False)
            report = driver.run(host, resolve_target("host", []), Options(policy="always"))
            runs.append((report.launches, str(graph.graph)))
        return lambda *inputs: [rows()]

    call_once(model(overlapping), [rows()], {}, lambda *traced: trace_for(twice, *traced), False)
    assert runs[0][0] > 0 and runs[1] == (0, runs[0][1])


@on_each_host
def test_float64_is_left_by_every_pattern(host):
    has_conv = "onnx" not in host  # onnxruntime has no float64 convolution.

    def each_pattern(x, w, v, b):
        results = x * root(x), F.silu(x @ w) * (x @ v), rotated(x, b, -b)
        return (*results, F.conv1d(x.transpose(1, 2), w[..., None])) if has_conv else results

    report = judged(host, model(each_pattern, torch.float64), rows().double(), expect={})
    left = {site.pattern for site in report.sites if "fp64" in site.reason}
    assert left == {"rms_norm", "linear", "rope", *["pointwise_conv"] * has_conv}


@on_each_host
def test_integers_are_left(host):
    if host.endswith("h100"):
        pytest.skip("torch has no integer matmul on CUDA, so the original cannot run")
    integers = model(lambda x, w, v, b: (x @ w + b, rotated(x, b, -b)), torch.int64)
    assert not judged(host, integers, (rows() * 9).long(), expect={}).found


def test_an_unknown_shape_is_left(tmp_path):
    text = "g (float[] x) => (float[] y) { y = MatMul(x, w) }"
    path = saved(model_of(text, w=weight(48, 40)), tmp_path / "model.onnx")
    report = opgraft.testing.assert_equivalent(path, normal(3, 48), expect={"linear": 0})
    assert "how many axes" in report.sites[0].reason


@on_each_host
def test_a_write_through_a_view_is_never_fused_across(host):
    def interrupted(x, w, v, b):
        hidden = x + 1
        scale, gate = root(hidden), hidden @ w
        hidden[:, 1:3] *= 3
        return hidden * scale, F.silu(gate) * (hidden @ v)

    report = judged(host, model(interrupted), rows(), expect={"linear": 2})
    assert {site.pattern for site in report.sites if not site.fused} == {"rms_norm", "gated_mlp"}
