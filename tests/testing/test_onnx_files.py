import subprocess
import sys
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from both_hosts import without_library
from devices import DTYPES
from exports import export
from onnx_graphs import layer, model_of, normal, saved, weight
from zoo import ZOO

from opgraft.hosts.onnx import loading
from opgraft.testing import NotEquivalent, assert_equivalent, verify
from opgraft.verify.onnx.interpreter import Interpreter
from opgraft.verify.onnx.sessions import SingleNodes


def test_inputs_go_in_order_by_name_or_not_at_all(tmp_path):
    path, x = saved(layer(), tmp_path / "a model.onnx", external=True), normal(30, 48)
    np.savez(tmp_path / "x.npz", x)
    for inputs in ([x], [torch.from_numpy(x)], [{"x": x}], [tmp_path / "x.npz"], []):
        assert assert_equivalent(path, *inputs).fused == {"linear": 1}
    assert_equivalent(str(path), kwargs={"x": x}, expect={"linear": 1})
    with pytest.raises(NotEquivalent, match="nothing was grafted"):
        assert_equivalent(path, disable=["linear"])
    with pytest.raises(ValueError, match="no input 1"):
        assert_equivalent(path, x, x)
    with pytest.raises(ValueError, match=r"call opgraft\.testing\.verify"):
        assert_equivalent(path, path)


def test_a_file_is_checked_without_torch(tmp_path):
    code = (
        "import opgraft, sys; opgraft.testing.assert_equivalent(sys.argv[1]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, saved(layer(), tmp_path / "model.onnx")]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "onnxruntime" in modules and "torch" not in modules


SCOPES = {
    "If": """flag = Constant<value = bool {1}>() y = If(flag) <
        then_branch = yes () => (float[N, 48] a) { a = MatMul(x, w) },
        else_branch = no () => (float[N, 48] b) { b = Neg(x) }> }""",
    "Loop": """count = Constant<value = int64 {3}>() last, all = Loop(count, , x) <
        body = step (int64 i, bool go, float[N, 48] h) => (bool on, float[N, 48] n, float[N, 48] s)
        { on = Identity(go) n = MatMul(h, w) s = Neg(h) }>
        axes = Constant<value = int64[1] {0}>() y = ReduceSum<keepdims = 0>(all, axes) }""",
    "Scan": """first = Constant<value = float[1] {0}>() last, y = Scan(first, x) <
        num_scan_inputs = 1, scan_input_directions = [1],
        body = step (float[1] sum, float[48] row) => (float[1] next, float[48] out)
        { p = MatMul(row, w) out = Add(p, sum) next = ReduceMax(p) }> }""",
    "a function": """y = local.scaled<by = 0.5>(x, w) }
        <domain: "local", opset_import: ["" : 18]> scaled <by> (a, b) => (c)
        { p = MatMul(a, b) c = LeakyRelu<alpha: float = @by>(p) }""",
}


@pytest.mark.parametrize("scope", SCOPES)
def test_a_site_inside_a_body_is_checked(tmp_path, scope):
    text = f"g (float[N, 48] x) => (float[N, 48] y) {{ {SCOPES[scope]}"
    path, feeds = (
        saved(model_of(text, w=normal(48, 48) / 8), tmp_path / "a.onnx"),
        {"x": normal(3, 48)},
    )
    ours = Interpreter(loading.load(path).model, feeds, SingleNodes(None)).outputs()
    np.testing.assert_allclose(ours, onnxruntime.InferenceSession(path).run(None, feeds), atol=1e-5)
    with without_library():
        assert_equivalent(path, expect={"linear": 1})
        lossy = mock.patch("opgraft.hosts.onnx.tensors.holds_exactly", return_value=True)
        with lossy, pytest.raises(NotEquivalent, match="wrong result from linear"):
            assert_equivalent(path)


def test_a_near_tie_in_a_top_k_is_no_difference(tmp_path):
    def mixture(name, scores):
        text = f"""g (float16[N, 48] x) => (float16[N, 2, 16] y) {{ p = MatMul(x, w) {scores}
            k = Constant<value = int64[1] {{2}}>() best, chosen = TopK(s, k)
            y = Gather(e, chosen) }}"""
        tables = {"w": weight(48, 8) / 100, "e": weight(8, 16), "c": np.array(1)}
        return saved(
            model_of(text, **{k: a.astype(np.float16) for k, a in tables.items()}), tmp_path / name
        )

    first = mixture("a.onnx", "r = Add(p, c) s = Cast<to = 1>(r)")
    # The same scores, rounded on another grid.
    scaled = """f = Constant<value = float {1.25}>() h = Cast<to = 10>(f) q = Mul(p, h)
        r = Add(q, h) u = Cast<to = 1>(r) s = Div(u, f)"""
    other = mixture("b.onnx", scaled)
    verdicts = [verify(first, other, dims={"N": 1}, seed=seed) for seed in range(40)]
    assert all(verdicts) and any("near tie" in str(verdict) for verdict in verdicts)
    wrong = mixture("c.onnx", "r = Sub(c, p) u = Add(r, c) s = Cast<to = 1>(u)")
    outcomes = {verify(first, wrong, dims={"N": 1}, seed=seed).outcome for seed in range(5)}
    assert outcomes == {"differ"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [family for family in ZOO if family != "llama4"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_no_family_raises_a_false_alarm(tmp_path, family, dtype):
    entry = ZOO[family]
    path = export(entry.build(DTYPES[dtype]), entry.inputs(4, DTYPES[dtype]), tmp_path / "a.onnx")
    assert_equivalent(path, expect={"linear": entry.sites["linear"]})


def test_a_warning_points_at_the_users_call(tmp_path):
    with pytest.warns(UserWarning, match="it is empty") as caught:
        assert_equivalent(saved(layer(), tmp_path / "m.onnx"), dims={"N": 0})
    assert {warning.filename for warning in caught} == {__file__}
