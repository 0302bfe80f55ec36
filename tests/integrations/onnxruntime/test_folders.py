"""Folders that onnxruntime-genai's builder wrote, and files that optimum exported."""

import json
import os
import shutil
import subprocess
import sys

import genai_llm
import onnx
import onnxruntime_genai as genai
import pytest
import torch
from commands import assert_refused, invoke
from onnx_graphs import op_types, stored_bytes
from zoo import ZOO
from zoo_quantised import ONNX

import opgraft

CONFIG, LIBRARY, PROMPT = "genai_config.json", "libopgraft.so", [5, 17, 40, 9, 33, 21]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def session_options(config):
    return config["model"]["decoder"]["session_options"]


def edit(folder, change):
    change(config := json.loads((folder / CONFIG).read_bytes()))
    (folder / CONFIG).write_text(json.dumps(config))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = ONNX["genai_int4_tied"].build(tmp_path_factory.mktemp("a model")).parent
    edit(folder, lambda config: config["model"].update(eos_token_id=[1]))
    return folder


@pytest.fixture
def source(built, tmp_path):
    return shutil.copytree(built, tmp_path / "my source")


def test_stock_genai_runs_the_folder_with_our_kernels(source, tmp_path):
    before, fast = contents(source), tmp_path / "fast model"
    result = invoke("rewrite", source, "-o", fast, "--verify", "--policy", "always")
    assert result.exit_code == 0 and "2 of 2 decode_attention" in result.stdout, result.output
    assert contents(source) == before
    assert {*map(str, contents(fast))} == {*map(str, before), LIBRARY}
    assert stored_bytes(onnx.load(fast / "model.onnx")) <= stored_bytes(
        onnx.load(source / "model.onnx")
    )

    moved = fast.rename(tmp_path / "moved")
    edit(moved, lambda c: session_options(c).update(enable_profiling=str(tmp_path / "profile")))
    ours, theirs = (
        genai_llm.generate(genai.Model(str(folder)), PROMPT, 4) for folder in (moved, source)
    )
    assert ours == theirs and len(ours) == 4
    (profile,) = tmp_path.glob("profile*")
    ran = {event["args"].get("op_name", "") for event in json.loads(profile.read_bytes())}
    assert any(name.startswith("CachedAttention") for name in ran)
    assert not ran & {"MatMulNBits", "GroupQueryAttention"}


def test_an_earlier_output_is_replaced_unless_it_holds_a_file_of_the_users(source, tmp_path):
    fast, few = tmp_path / "fast", {"disable": ["linear", "gated_mlp", "decode_attention"]}
    opgraft.rewrite(source, fast, **few)
    first = contents(fast)
    opgraft.rewrite(source, fast, **few)
    assert contents(fast) == first
    (fast / "model.onnx.mine.data").write_text("mine")
    assert_refused(invoke("rewrite", source, "-o", fast), "holds what would be lost")
    assert (fast / "model.onnx.mine.data").read_text() == "mine"


def test_data_that_another_model_reads_and_a_linked_folder_are_copied(source, tmp_path):
    shutil.copy(source / "model.onnx", source / "embedding.onnx")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "adapter").write_text("mine")
    (source / "adapters").symlink_to(tmp_path / "elsewhere")
    fast = tmp_path / "fast"
    assert opgraft.rewrite(source, fast, disable=["linear", "gated_mlp", "decode_attention"]).fused
    for name in ("embedding.onnx", "model.onnx.data", "adapters/adapter"):
        assert (fast / name).read_bytes() == (source / name).read_bytes()
    assert len(genai_llm.generate(genai.Model(str(fast)), PROMPT, 2)) == 2


def test_with_nothing_to_graft_no_library_is_named(source, tmp_path):
    patterns = ["linear", "gated_mlp", "decode_attention", "rms_norm"]
    assert not opgraft.rewrite(source, tmp_path / "same", disable=patterns).fused
    assert LIBRARY not in (tmp_path / "same" / CONFIG).read_text()
    assert len(genai_llm.generate(genai.Model(str(tmp_path / "same")), PROMPT, 2)) == 2


@pytest.mark.parametrize("inside", ["", "fast"])
def test_the_source_is_never_written(source, inside):
    before = contents(source)
    assert_refused(invoke("rewrite", source, "-o", source / inside), "that would change")
    assert contents(source) == before


BROKEN = {
    "names the library mine.so": lambda c: session_options(c).update(custom_ops_library="mine.so"),
    "we run on CPUs": lambda c: session_options(c).update(provider_options=[{"cuda": {}}]),
    "lies outside the folder": lambda c: c["model"]["decoder"].update(filename="../model.onnx"),
    "has no `model.decoder`": lambda c: c.pop("model"),
    "absent.onnx": lambda c: c["model"]["decoder"].update(filename="absent.onnx"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_config_that_cannot_be_served(source, tmp_path, cause):
    edit(source, BROKEN[cause])
    assert_refused(invoke("rewrite", source, "-o", tmp_path / "fast"), cause)
    assert [*tmp_path.iterdir()] == [source]


def test_a_config_from_a_windows_editor_and_none_at_all(source):
    expected, config = opgraft.explain(source).fused, source / CONFIG
    config.write_text(config.read_text().replace(",", ",\n"), "utf-8-sig", newline="\r\n")
    assert opgraft.explain(source).fused == expected
    config.unlink()
    assert_refused(invoke("explain", source), f"must have a {CONFIG}")


@pytest.mark.exhaustive
def test_the_example_with_the_pretrained_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--folder", str(tmp_path), "--tokens", "4"])
    genai_llm.main()
    grafted, _, _, theirs, _, _, ours = capsys.readouterr().out.splitlines()
    assert "30 of 30 decode_attention" in grafted and "151 of 151 linear" in grafted
    assert ours == theirs and ours.startswith("The capital of France is the")


@pytest.fixture(scope="module")
def with_optimum(tmp_path_factory):
    """It needs an older transformers than ours, so both go into a folder of their own."""
    folder = tmp_path_factory.mktemp("optimum")
    packages = ["optimum==2.1.0", "optimum-onnx==0.1.0", "transformers==4.57.6"]
    packages += ["tokenizers<0.23", "huggingface_hub<1", "requests", "urllib3", "certifi", "idna"]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
    subprocess.run([*pip, *packages, "charset_normalizer"], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_optimums_export_with_a_cache(with_optimum, tmp_path, family):
    ZOO[family].build(torch.bfloat16).model.save_pretrained(tmp_path / "source")
    export = [sys.executable, "-m", "optimum.exporters.onnx", "-m", tmp_path / "source"]
    how = ["--task", "text-generation-with-past", "--dtype", "fp32"]
    subprocess.run([*export, *how, tmp_path], check=True, env=with_optimum)
    fast = tmp_path / "fast.onnx"
    report = opgraft.rewrite(tmp_path / "model.onnx", fast, policy="always", verify=True)
    assert (report.fused["decode_attention"], report.fused["linear"]) == (2, 15)
    assert "Softmax" not in op_types(onnx.load(fast))
