import json

import pytest
import torch
import transformers
from both_hosts import without_codegen
from grafting import run_compiled
from zoo import ZOO

import opgraft


@pytest.fixture
def llama():
    entry = ZOO["llama"]
    return entry.build(torch.bfloat16), *entry.inputs(1, torch.bfloat16)


def test_it_plans_for_a_device_that_is_not_here(llama):
    report = opgraft.explain(*llama, target="h100")
    assert report.found == {name: count for name, count in ZOO["llama"].sites.items() if count}
    assert report.fused["linear"] == report.found["linear"]
    assert {site.schedule.kernels for site in report.sites if site.fused} == {"triton"}
    assert json.loads(report.to_json())["fused"] == report.fused


def test_a_site_has_its_module_and_line_and_repeated_layers_share_a_row(llama):
    report = opgraft.explain(*llama)
    places = [site.location for site in report.sites]
    assert any(p.startswith("model.model.layers.1.mlp.up_proj (modeling_llama.py:") for p in places)
    listing = report.to_text(sites=True)
    assert "linear at model.model.layers.[0-1].mlp.up_proj (modeling_llama.py:" in listing


def test_it_agrees_with_the_backend():
    layers = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 2))
    x = torch.randn(2, 2048)
    explained = opgraft.explain(layers, x)
    _, compiled = run_compiled(layers, x, policy="profitable")
    assert [site.location[0] for site in (*explained.sites, *compiled.sites)] == [*"0101"]
    assert [site.fused for site in explained.sites] == [True, False]
    assert [(site.reason, site.schedule) for site in explained.sites] == [
        (site.reason, site.schedule) for site in compiled.sites
    ]


@pytest.mark.parametrize(
    ("target", "tokens", "grafted"),
    [("x86-avx512", 1, False), ("x86-avx512", 2, True), ("x86-avx2", 1, True)],
)
def test_fp16_is_left_where_the_hosts_one_token_kernel_is_faster(target, tokens, grafted):
    layer = torch.nn.Linear(2048, 2048, dtype=torch.float16)
    (site,) = opgraft.explain(layer, torch.randn(tokens, 2048).half(), target=target).sites
    assert site.fused == grafted
    assert ("no time saved" in site.reason) != grafted


def test_every_call_sees_every_graph():
    class Broken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

        def forward(self, x, scale):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x * scale)

    model, known = Broken(), len(opgraft.reports())
    for tokens in [1, *range(1, 11)]:
        report = opgraft.explain(model, torch.randn(tokens, 8), kwargs={"scale": 2})
        assert report.found == {"linear": 2}
    assert len(opgraft.reports()) == known

    # None of those calls counts towards Dynamo's limit on recompiling the model.
    with without_codegen():
        torch.compile(model, backend="opgraft")(torch.randn(1, 8), 2)
    assert [report.found for report in opgraft.reports()[known:]] == [{"linear": 1}] * 2


def test_a_compiled_model_is_explained_like_the_original():
    compiled = torch.compile(torch.nn.Linear(8, 8), backend="opgraft")
    assert opgraft.explain(compiled, torch.randn(1, 8)).found == {"linear": 1}


def test_a_mode_without_passes_is_explained():
    report = opgraft.explain(torch.nn.Linear(8, 8), torch.randn(1, 8), mode="lite")
    assert not report.fused
    assert "runs no graph pass" in str(report)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="found no graph"):
        opgraft.explain(lambda number: number + 1, 2)
    with pytest.raises(ValueError, match="meta device"):
        opgraft.explain(torch.nn.Linear(8, 8, device="meta"), torch.ones(1, 8, device="meta"))
    with pytest.raises(TypeError, match="a program or a path, not int"):
        opgraft.explain(3)
    with pytest.raises(ValueError, match=r"unknown target 'tpu'.*h100"):
        opgraft.explain(torch.relu, torch.ones(1), target="tpu")


def test_a_call_that_raises_hides_nothing_from_later_ones():
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=64)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[5, 6]])
    with pytest.raises(AttributeError):
        opgraft.explain(model, kwargs={"input_ids": transformers.BatchEncoding({"input_ids": ids})})
    report = opgraft.explain(model, ids)
    assert (len(report.graphs), report.found["linear"]) == (1, 5)
