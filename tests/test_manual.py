"""Runs each page's code from top to bottom, with a small model in place of the pretrained one."""

import contextlib
import re
import runpy
import shlex
import shutil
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
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
PRINTS = {
    "README": "The models agree",
    "architecture": "multiply_sum",
    "emit": "launch.json",
    "equivalence": "The models agree",
    "experts": "2 of 2 routed_experts, 2 of 2 routing",
    "export": "grafted 1 of 1 linear",
    "extending": "grafted 1 of 1 snake",
    "generate": "grafted 1 of 1 decode_attention",
    "onnx": "wrote libfast.so",
    "quantised": "(quantised int8[",
    "reports": "grafted 1 of 1 linear",
    "targets": "medium tile policy",
    "torch-compile": "The capital",
    "tuning": "tuned 1 problem",
    "vulkan": "The shaders run on",
}
RUN = [*PRINTS, "functional"]
MARKS = {"emit": pytest.mark.mlir, "vulkan": pytest.mark.vulkan}
TAKE_A_MACHINE = ("make", "pip", "apt", "torchrun", "python benchmarks/")
FILES = {"toml": "my-card.toml", "mlir": "layer.mlir"}


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.M)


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
    for language, text in blocks:
        code = text.replace(PRETRAINED, model.as_posix())
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.splitlines():
                run_shell(line, model)
        elif language in FILES:
            Path(FILES[language]).write_text(code)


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
    blocks, readme, names = blocks_of(page), blocks_of("README"), {}
    run([("python", readme[0][1].partition("model = opgraft.accelerate")[0])], small_model, names)
    if any("model.onnx" in text for _, text in blocks):
        run_shell(f"python examples/export_llm.py {small_model} model.onnx", small_model)
    known = len(opgraft.reports())
    try:
        # Inductor's own code takes long to compile. Only the tuner needs it.
        with contextlib.nullcontext() if page == "tuning" else without_codegen():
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
    lines = [(page, line) for page in PAGES for _, t in blocks_of(page) for line in t.splitlines()]
    assert {page for page, line in lines if not line.startswith(TAKE_A_MACHINE)} <= set(RUN)


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        file = PAGES[page].parent / name if name else PAGES[page]
        assert file.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{name}#{anchor}"


@pytest.mark.parametrize("module", ["opgraft", *(f"opgraft.{m}" for m in opgraft._SUBMODULES)])
def test_the_manual_describes_each_public_name(module):
    manual = "".join(path.read_text("utf-8") for path in PAGES.values())
    public = __import__(module, fromlist=["__all__"]).__all__
    assert [name for name in public if not re.search(rf"[`.]{name}\b", manual)] == []
