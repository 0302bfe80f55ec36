"""Runs each page's code from top to bottom, with a small model in place of the pretrained one."""

import contextlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from both_hosts import without_codegen
from commands import invoke
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import opgraft
from opgraft.extend import remove_pattern
from opgraft.ir.fused import custom_ops

ROOT = Path(__file__).parents[1]
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
PAGES = {path.stem: path for path in ROOT.glob("*.md")}
PAGES |= {
    p.relative_to(ROOT / "docs").as_posix()[:-3]: p for p in sorted(ROOT.glob("docs/**/*.md"))
}
PRINTS = {
    "README": "The capital",
    "architecture": "multiply_sum",
    "emit": "launch.json",
    "equivalence": "The models agree",
    "experts": "2 of 2 routed_experts, 2 of 2 routing",
    "export": "grafted 1 of 1 linear",
    "guides/adapter": "1 of 1 decode_attention",
    "guides/checking": "The models differ",
    "guides/device": "tuned 1 problem",
    "guides/generate": "The tokens agree",
    "guides/measure": "it has 100 tokens",
    "guides/onnx": "Verified, and written",
    "guides/pattern": "{'capped_head': 1}",
    "guides/quantised": "MB of quantised weights",
    "onnx": "wrote libfast.so",
    "reports": "grafted 1 of 1 linear",
    "targets": "medium tile policy",
    "torch-compile": "The capital",
    "tuning": "tuned 1 problem",
    "vulkan": "The shaders run on",
}
RUN = [*PRINTS, "functional"]
MARKS = {"emit": pytest.mark.mlir, "vulkan": pytest.mark.vulkan}
TAKE_A_MACHINE = ("make", "pip", "apt", "torchrun", "python benchmarks/", ".venv/bin/")
FILES = {"toml": "my-card.toml", "mlir": "layer.mlir"}
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.M)


def blocks_of(page):
    """The language, the file to save it as, and the code. Not the one line that needs a model."""
    blocks = BLOCK.findall(PAGES[page].read_text("utf-8"))
    return [block for block in blocks[page == "README" :] if block[0] != "text"]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("small"), ["?", "The", "capital", "of", "France", "is"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=1, vocab_size=64, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def run_shell(line, model):
    """The export takes long, and several pages need it."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "opgraft":
        result = invoke(*arguments)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        print(result.stdout)
    elif line.startswith("python examples/export_llm.py"):
        if not (model / "model.onnx").exists():
            with mock.patch.object(sys, "argv", arguments), contextlib.chdir(model):
                runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        for file in model.glob("model.onnx*"):
            shutil.copy(file, file.name)
    else:
        assert line.startswith(TAKE_A_MACHINE)
        assert all((ROOT / name).exists() for name in arguments if name.endswith(".py"))


def run(blocks, model, names):
    for language, file, text in blocks:
        code = text.replace(PRETRAINED, model.as_posix())
        if file := file or FILES.get(language):
            Path(file).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.splitlines():
                run_shell(line, model)


def assert_projected_and_rotated(names):
    """The page on functions prints nothing. At position 7, it turns 8 of a head's 32 pairs."""
    normed = torch.nn.functional.rms_norm(names["x"].float(), [512], eps=1e-6)
    query, key, value = (normed @ weight.float().T for weight in names["weights"])
    pairs = torch.arange(32)
    turns = torch.exp(7j * 10000 ** (-pairs / 32) * (pairs < 8))
    query, key = (torch.complex(*x.view(-1, 1, 64).chunk(2, -1)) * turns for x in (query, key))
    query, key = (torch.cat([x.real, x.imag], -1) for x in (query, key))
    for name, expected in {"query": query, "key": key, "value": value}.items():
        assert names[name].shape == expected.shape
        assert (names[name] - expected).norm() < 2**-7 * expected.norm(), name


@pytest.mark.parametrize("page", [pytest.param(p, marks=MARKS.get(p, ())) for p in RUN])
def test_the_code_of_a_page_runs(page, small_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    blocks, names = blocks_of(page), {}
    if page != "README" and not page.startswith("guides/"):  # Those stand alone.
        loading = blocks_of("README")[1][2].partition("model = opgraft.accelerate")[0]
        run([("python", "", loading)], small_model, names)
    if not page.startswith("guides/") and any("model.onnx" in text for *_, text in blocks):
        run_shell(f"python examples/export_llm.py {small_model} model.onnx", small_model)
    known = len(opgraft.reports())
    try:
        # Inductor's own code takes long to compile. Only the tuner needs it.
        with contextlib.nullcontext() if page in ("tuning", "guides/device") else without_codegen():
            run(blocks, small_model, names)
    finally:
        for kind in custom_ops():
            remove_pattern(kind.pattern())
    if page == "functional":
        assert_projected_and_rotated(names)
    else:
        assert PRINTS[page] in capsys.readouterr().out
    if page == "torch-compile":  # It prints its prompt, whether or not the backend ran.
        assert {report.found["linear"] for report in opgraft.reports()[known:]} == {8}
    if Path(FILES["toml"]).exists():
        sizes = {"tokens": 1, "in_features": 64, "out_features": 64}
        assert opgraft.plan("linear", target=FILES["toml"], **sizes).legal


def test_no_page_with_code_is_left_out():
    lines = [(page, line) for page in PAGES for *_, t in blocks_of(page) for line in t.splitlines()]
    assert {page for page, line in lines if not line.startswith(TAKE_A_MACHINE)} <= set(RUN)


def test_the_site_builds_with_no_broken_link_and_describes_each_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert not built.returncode, built.stderr
    reference = (tmp_path / "docs/api.html").read_text("utf-8")
    for module in (opgraft, *(getattr(opgraft, name) for name in opgraft._SUBMODULES)):
        for name in module.__all__:
            assert re.search(rf'id="{module.__name__}(\.{name}){{1,2}}"', reference), name
            assert getattr(module, name).__doc__, name


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"architecture"}))
def test_users_read_host_only_as_the_name_of_a_target(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", PAGES[page].read_text("utf-8")))
    assert not re.findall(r".*\bhosts?\b.*", prose, re.I)
