import copy
import re

import pytest
import torch
from commands import invoke
from onnx_graphs import layer, model_of, saved, weight
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

import opgraft
from opgraft.common.messages import roughly
from opgraft.report import Report, Site
from opgraft.report.text import SCREEN_LINES, height

SIZES = dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, vocab_size=64)
ACCELERATE, GRAPHS, NARROW, STATIC = "accelerate(model)", "CUDA graphs", "16 bits", "static cache"


def first_line(report):
    return str(report).splitlines()[0]


def advised(report):
    steps = [line for line in str(report).splitlines() if line.startswith(("Next", "Then"))]
    return [c for step in steps for c in (ACCELERATE, GRAPHS, NARROW, STATIC) if c in step]


@pytest.fixture(scope="module")
def llama():
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **SIZES)).bfloat16().eval()


@pytest.fixture(scope="module")
def step(llama):
    with torch.no_grad():
        cache = llama(torch.ones(3, 5, dtype=torch.long)).past_key_values
    ids = torch.ones(3, 1, dtype=torch.long)
    return opgraft.explain(llama, ids, None, None, copy.deepcopy(cache), target="h100")


def test_the_first_line_says_which_graph_it_is(llama, step, tmp_path):
    assert first_line(step).startswith("opgraft: decode graph, 3 tokens: grafted ")
    ids = torch.ones(2, 70, dtype=torch.long)
    prompt = opgraft.explain(llama, ids, kwargs={"logits_to_keep": 1}, target="h100")
    assert first_line(prompt).startswith("opgraft: prompt graph, 140 tokens: ")
    tokens_first = opgraft.explain(torch.nn.Linear(8, 8), torch.randn(50, 1, 8))
    assert first_line(tokens_first).startswith("opgraft: prompt or decode graph, 50 tokens")
    images = opgraft.explain(torch.nn.Conv2d(8, 8, 1), torch.randn(2, 8, 4, 4))
    assert first_line(images) == "opgraft: image graph, batch 2: nothing grafted"
    file = opgraft.explain(saved(layer(), tmp_path / "model.onnx"))
    assert first_line(file).startswith("opgraft: prompt or decode graph, any token count: ")
    assert advised(prompt) == advised(step) == [ACCELERATE]


def test_a_merged_call_saves_once(step):
    calls = [call for graph in step.graphs for call in graph.calls if call.saved_us]
    assert any(call.sites[1:] for call in calls)
    by_layers = sum(call.saved_us for call in calls if call.work.weights)
    assert re.findall(r": (\w+ \d+ .s) in all", str(step))[0] == roughly(by_layers)
    for entry in step.to_text(sites=True).split("\n\n"):
        assert entry.count(" in all") == ("grafted: estimated" in entry)


def test_an_estimate_has_one_digit_at_most():
    shown = [*map(roughly, (0.044, 1.4, 37, 960, 12_345))]
    assert shown == ["under 1 µs", "about 1 µs", "about 40 µs", "about 1 ms", "about 10 ms"]


def test_kernel_parameters_appear_on_request(step):
    assert "tile" not in str(step) + step.to_text(sites=True)
    assert "tile" in step.to_text(kernels=True)
    assert not re.search(r"\bhost\b", step.to_text(kernels=True) + str(step))


def test_sites_are_grouped_by_reason_with_the_largest_weights_first():
    small, large, wide = (torch.nn.Linear(64, n, False).bfloat16() for n in (32, 64, 4096))

    def model(x):
        return small(x), large(x.sin().repeat(100, 1)), wide(x.cos().repeat(200, 1))

    lines = str(opgraft.explain(model, torch.randn(1, 64).bfloat16(), target="h100")).splitlines()
    left, why, grafted, _ = lines[lines.index("weights  sites") + 1 :][:4]
    assert left.split()[:5] == ["532", "kB", "left", "2", "linear,"]
    assert why.strip() == "it has 100 to 200 tokens, and torch's own kernel is used past 16"
    assert grafted.split()[:5] == ["4.1", "kB", "grafted", "1", "linear,"]
    assert lines[0].endswith("grafted 1 of 3 sites, with under 1% of their weights")


def test_any_report_fits_one_screen_and_a_flag_gives_the_rest():
    reasons = [f"it is {letter * count}" for letter in "abcde" for count in range(1, 100, 10)]
    sites = [Site("rope", f"at.{n}", False, why, None, "bf16[8]") for n, why in enumerate(reasons)]
    report = Report("h100", "profitable", sites, [f"A note {'x' * 30 * n}." for n in range(9)])
    assert height(str(report).splitlines()) <= SCREEN_LINES
    assert "more reasons" in str(report) and "more lines of notes" in str(report)
    assert all(line in report.to_text(sites=True) for line in (*reasons, *report.notes))


def test_it_ends_with_the_changes_that_apply():
    def attend(x, keys, values):
        query, key, value = projection(x).view(1, 1, 3, 2, 32).permute(2, 0, 3, 1, 4)
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        return torch.nn.functional.scaled_dot_product_attention(query, keys, values), keys, values

    projection = torch.nn.Linear(64, 192)
    inputs = torch.randn(1, 1, 64), torch.randn(1, 2, 9, 32), torch.randn(1, 2, 9, 32)
    assert advised(opgraft.explain(attend, *inputs, target="h100", mode=None)) == [GRAPHS, NARROW]
    projection.bfloat16()
    inputs = [tensor.bfloat16() for tensor in inputs]
    assert advised(opgraft.explain(attend, *inputs, target="x86-avx2", mode=None)) == [STATIC]

    config = BertConfig(num_hidden_layers=2, attn_implementation="eager", **SIZES)
    encoder, ids = BertModel(config, False).eval(), torch.ones(1, 200, dtype=torch.long)
    report = opgraft.explain(encoder, ids, kwargs={"output_attentions": True}, target="x86-avx2")
    assert not advised(report) and "Keep the model as it is" in str(report)


def test_an_onnx_weight_that_fits_16_bits_needs_no_rounding(tmp_path):
    narrow = opgraft.explain(saved(layer(), tmp_path / "narrow.onnx"))
    assert narrow.fused == {"linear": 1} and not advised(narrow)
    text = "g (float[N, 48] x) => (float[N, 40] y) { y = MatMul(x, w) }"
    source = saved(model_of(text, w=weight(48, 40) / 3), tmp_path / "wide.onnx")
    assert advised(opgraft.explain(source)) == [NARROW]

    result = invoke("rewrite", source, "-o", tmp_path / "fast.onnx", "--verify")
    (line,) = result.stdout.splitlines()
    assert line.startswith("Nothing to graft") and "it needs all 32 bits" in line
    assert result.exit_code == 0 and opgraft.testing.verify(source, tmp_path / "fast.onnx")


def test_the_commands_list_sites_and_kernels_on_request(tmp_path):
    report = opgraft.explain(source := saved(layer(), tmp_path / "model.onnx"))
    for flag in ("sites", "kernels"):
        text = report.to_text(**{flag: True})
        assert invoke("explain", source, f"--{flag}").stdout.strip() == text != str(report)
        assert invoke("rewrite", source, "-o", tmp_path / flag, f"--{flag}").stdout.startswith(text)


def test_an_approximation_shows_at_any_detail():
    router = torch.nn.Linear(4096, 192, False)
    x = torch.randn(64, 4096).bfloat16()
    report = opgraft.explain(lambda x: router(x.float()), x, target="h100")
    assert report.fused["router"] == 1
    assert all("approximate: " in text for text in (str(report), report.to_text(sites=True)))
