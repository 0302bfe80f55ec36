import pytest
import torch
from both_hosts import without_codegen
from devices import DEVICES
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

import opgraft
from opgraft.bench import generation, torch_models
from opgraft.pipeline.options import Options
from opgraft.runtime import launch
from opgraft.testing import NotEquivalent


class Stateful(torch.nn.Module):
    """It would overrun its cache and recompile, if calls did not start from one state."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(512, 1024, False), torch.nn.Linear(1024, 512, False)
        self.table, self.history = torch.nn.Embedding(1000, 512), []
        self.register_buffer("position", torch.zeros(1))

    def forward(self, ids, cache):
        y = self.down(self.up(self.table(ids)).sin())
        cache.index_copy_(0, self.position.long(), y)
        self.position += 1
        self.history.append(y)
        return y * len(self.history)


def small_llama(device="cpu"):
    sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, vocab_size=512)
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).to(device, torch.bfloat16)


def grafted_calls(timing):
    return {(part.name, part.place): part.calls for part in timing.parts if part.kind == "grafted"}


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_is_timed_from_one_state_and_left_in_it(device):
    model = Stateful().to(device, torch.bfloat16)
    ids, cache = torch.tensor([3], device=device), torch.zeros(2, 512, device=device).bfloat16()
    call = opgraft.benchmark(model, ids, cache, policy="always", budget=0).call
    assert not (model.history or model.position.any() or cache.any())
    assert call.report.fused == {"linear": 2} and len(call.report.graphs) == 1
    assert call.check == "The results agree."
    assert [peer.name for peer in call.peers] == ["torch eager", "torch.compile"]
    assert grafted_calls(call.ours) == {("linear", "up"): 1, ("linear", "down"): 1}
    assert any(
        part.name.startswith("Inductor: ") and "sin" in part.name for part in call.ours.parts
    )
    assert not grafted_calls(call.baseline) and call.baseline.parts[1:]
    assert sum(part.ms for part in call.ours.parts) == pytest.approx(call.ours.ms)
    assert call.ours.bytes_read == pytest.approx(2 * 2 * 512 * 1024 + cache.nbytes, abs=32)


def test_a_wrong_kernel_is_not_timed(monkeypatch):
    right = launch.Bound.__call__
    monkeypatch.setattr(launch.Bound, "__call__", lambda *given: [1.1 * t for t in right(*given)])
    model, x = torch.nn.Linear(512, 512), torch.randn(1, 512)
    with pytest.raises(NotEquivalent, match="wrong result from linear"):
        opgraft.benchmark(model, x, policy="always")


@pytest.mark.parametrize("device", DEVICES)
def test_a_transformers_model_also_generates(device):
    model, ids = small_llama(device).eval(), torch.tensor([[5, 6, 7], [8, 9, 10]], device=device)
    result = opgraft.benchmark(model, ids, new_tokens=6, policy="always", budget=0)
    assert type(model) is LlamaForCausalLM
    made = result.generate
    assert (made.tokens, made.check) == (12, "The tokens agree.")
    assert made.tokens_a_second() == pytest.approx(12_000 / made.ours.ms)
    assert str(made.report).startswith("opgraft: decode graph, 2 tokens")
    assert "accelerate" not in str(made.report) and "tokens/s" in str(result)
    assert len(made.peers) == 1 + (device == "cuda")
    calls = grafted_calls(made.ours)
    assert calls["gated_mlp", "model.layers.0.mlp"] in (5, 6)  # A GPU may take one step ahead.
    assert {name for name, place in calls if place} >= {"linear", "decode_attention"}
    assert all(place for _, place in calls)
    assert "prompt graph, 6 tokens" in result.call.work and result.call.report.fused["linear"] == 8


@pytest.mark.parametrize("device", DEVICES)
def test_only_sites_that_were_checked_are_said_to_agree(device):
    model = torch.nn.Linear(2048, 2048, device=device, dtype=torch.bfloat16)
    x, mode = model.weight[:1].detach().clone(), "reduce-overhead" if device == "cuda" else None
    report, options = opgraft.explain(model, x), Options(mode=mode, strict=True)
    assert report.fused == {"linear": 1}
    assert torch_models._by_sites(model, [x], {}, options, report) == "Each grafted site agrees."
    assert "cannot judge" in torch_models._by_sites(model, [x * torch.nan], {}, options, report)


def test_a_graph_that_serves_several_layers_is_counted_for_each():
    class Broken(torch.nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return torch.nn.functional.linear(x, self.weight)

    layers = [Broken(256, 256, False) for _ in range(3)]

    def model(x):
        for layer in layers:
            x = layer(x)
        return x

    result = opgraft.benchmark(model, torch.randn(1, 256), budget=0, policy="always")
    assert result.call.ours.bytes_read == 3 * (256 * 256 + 256) * 4
    assert result.adoption.endswith("Give it the same policy.")


def test_a_generate_that_takes_no_compiled_step_says_why():
    model, ids = small_llama().train(), torch.tensor([[5, 6, 7]])
    model.model.layers[0].self_attn.attention_dropout = 0.5
    state = torch.get_rng_state()
    with without_codegen(), pytest.warns(match="without the compiled step"):
        result = opgraft.benchmark(model, ids, new_tokens=8, budget=0)
    assert result.generate.check == "The tokens agree." and not result.generate.report.fused
    assert "Why nothing: generate runs without the compiled step, since" in str(result)
    assert "before eval()" in str(result) and "Keep" not in str(result)
    assert " 0 B" not in str(result) and torch.equal(torch.get_rng_state(), state)


def test_tokens_that_stock_would_not_choose_are_found():
    model, ids = small_llama().eval(), torch.tensor([[5, 6, 7]])
    arguments = generation._arguments(model, [ids], {}, 4)
    tokens = [*model.generate(**arguments)[:, 3:].T]
    report = opgraft.Report("x86-avx2", "always", [])
    assert generation._compared(model, arguments, tokens, report) == "The tokens agree."
    tokens[3] = model(torch.cat([ids, torch.stack(tokens[:3], 1)], 1)).logits[:, -1].argmin(-1)
    with pytest.raises(NotEquivalent, match="1 of 4 tokens"):
        generation._compared(model, arguments, tokens, report)


def test_an_encoder_decoder_needs_only_its_prompt():
    config = T5Config(d_model=64, d_ff=64, num_layers=1, vocab_size=64, decoder_start_token_id=0)
    model, ids = T5ForConditionalGeneration(config).eval(), torch.tensor([[5, 6, 7]])
    with without_codegen(), torch.no_grad():
        options = Options(policy="always", strict=True)
        contest, stock = generation.contest(model, [ids], {}, options, 3, lambda step: None)
    assert contest.tokens == 3 and contest.report.fused["linear"]
    assert stock.shared.weight is model.shared.weight
    assert stock(ids, **generation.with_decoder_ids(stock, [ids], {})).logits.shape == (1, 1, 64)


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(TypeError, match="not int"):
        opgraft.benchmark(3)
    with pytest.raises(ValueError, match="threads is for ONNX"):
        opgraft.benchmark(torch.sin, torch.ones(3), threads=2)
    (compiled := torch.nn.Linear(8, 8)).compile()
    wrapped = torch.nn.Linear(8, 8)
    wrapped.forward = torch.compile(wrapped.forward)
    for model in (compiled, torch.nn.Sequential(wrapped), torch.compile(torch.sin)):
        with pytest.raises(ValueError, match="not compiled"):
            opgraft.benchmark(model, torch.ones(8))
    with pytest.raises(TypeError, match="pass that as kwargs="):
        opgraft.benchmark(small_llama(), {"input_ids": torch.tensor([[5]])})
    with pytest.raises(ValueError, match="no graph"):
        opgraft.benchmark(lambda: 3)
