import json

import numpy as np
import pytest
from commands import assert_refused, invoke
from onnx_graphs import layer, model_of, saved, weight

import opgraft
from opgraft.bench import onnx_files

TEXT = """g (int64[N] ids) => (float[N, 40] z) {
    x = Gather(table, ids) \n h = MatMul(x, up) \n s = Sin(h) \n y = MatMul(s, down)
    z = Cos(y) }"""


@pytest.fixture
def source(tmp_path):
    weights = {"table": weight(1000, 48), "up": weight(48, 64), "down": weight(64, 40)}
    return saved(model_of(TEXT, **weights), tmp_path / "my model.onnx")


def test_each_site_and_op_gets_its_time(source):
    before = source.read_bytes()
    result = opgraft.benchmark(source, np.arange(3), budget=0, threads=1)
    call = result.call
    assert call.report.fused == {"linear": 2} and call.check == "The results agree."
    assert "ids int64[3]" in call.work and result.generate is None
    grafted = {part.place: part.calls for part in call.ours.parts if part.kind == "grafted"}
    assert grafted == {"h": 1, "y": 1}
    assert {"Sin", "Cos"} <= {part.name for part in call.ours.parts}
    assert {part.name: part.calls for part in call.baseline.parts}["MatMul"] == 2
    for timing in (call.ours, call.baseline):
        assert sum(part.ms for part in timing.parts) == pytest.approx(timing.ms)
    # The table is only looked up. Ours are bf16, in panels of 32 channels.
    assert call.baseline.bytes_read == 4 * (48 * 64 + 64 * 40) + 3 * 8
    assert call.ours.bytes_read == 2 * (48 * 64 + 64 * 64) + 3 * 8
    assert [*source.parent.iterdir()] == [source] and source.read_bytes() == before


def test_only_chosen_experts_and_one_branch_count_as_read(tmp_path):
    text = """g (float[T, 16] x, float[T, 4] logits, bool first) => (float[T, 16] z) {
        y = com.microsoft.QMoE<k=1, normalize_routing_weights=0>(x, logits, w, s, , w, s)
        z = If(first) <
            then_branch = a () => (float[T, 16] p) { p = MatMul(y, matrix) },
            else_branch = b () => (float[T, 16] q) { q = Mul(y, vector) }> }"""
    experts = {"w": np.ones((4, 16, 8), "u1"), "s": np.ones((4, 16), "f")}
    model = model_of(text, matrix=weight(16, 16), vector=weight(16), **experts)
    inputs = np.ones((1, 16), "f"), np.ones((1, 4), "f"), np.array(True)
    call = opgraft.benchmark(saved(model, tmp_path / "model.onnx"), *inputs, budget=0).call
    assert call.baseline.bytes_read == (16 * 8 + 16 * 4) + 16 * 4 + sum(a.nbytes for a in inputs)


def test_the_command_prints_json_and_writes_the_page(source, tmp_path):
    page, flags = tmp_path / "page.html", ["--budget", "0", "--dim", "N=5"]
    stored = json.loads(invoke("bench", source, *flags, "--json", "--html", page).stdout)
    assert "int64[5]" in stored["call"]["work"] and stored["bandwidth_gb_s"] > 0
    assert len(stored["call"]["ours"]["rounds_ms"]) == 7
    assert "Before: onnxruntime" in page.read_text("utf-8")
    text = invoke("bench", source, *flags, "--disable", "linear").stdout
    assert text.splitlines()[0].endswith("and nothing was grafted")


def test_a_wrong_rewrite_is_not_timed(source, monkeypatch):
    def wrong(_, destination, *arguments, **named):
        other = model_of(TEXT.replace("Cos", "Sin"), **weights)
        return right(saved(other, destination.with_name("other.onnx")), destination, *arguments)

    weights = {"table": weight(1000, 48), "up": weight(48, 64), "down": weight(64, 40)}
    right = onnx_files.save_grafted
    monkeypatch.setattr(onnx_files, "save_grafted", wrong)
    result = invoke("bench", source)
    assert result.exit_code == 1 and "nothing was timed" in result.stderr and not result.stdout


def test_bad_input_is_refused(tmp_path):
    opgraft.rewrite(source := saved(layer(), tmp_path / "model.onnx"), tmp_path / "fast.onnx")
    assert_refused(invoke("bench", tmp_path / "fast.onnx"), "rewritten already")
    assert_refused(invoke("bench", tmp_path / "none.onnx"), "none.onnx")
    assert_refused(invoke("bench", tmp_path / "model.pt2"), "exported program")
    assert_refused(invoke("bench", source, "--dim", "M=3"), "'M'")
    assert_refused(invoke("bench", source, "--html", source), "a model's name")
    for name, value in {"budget": -1, "threads": 0, "new_tokens": 1.5}.items():
        with pytest.raises(ValueError, match=name):
            opgraft.benchmark(source, **{name: value})
