"""Greedy tokens are stock's for each kind of model, or the model goes to stock and says why."""

import generating
import peft
import pytest
import torch
import transformers
from both_hosts import without_codegen
from devices import DEVICES
from generating import CACHE, IDS, built, prompts
from zoo import GQA, TOKENS, ZOO, _randomise

import opgraft
from opgraft.integrations.transformers import loop

pytestmark = pytest.mark.filterwarnings("error:opgraft")
DECODERS = [name for name in ZOO if name not in ("t5", "resnet", "mobilenet_v2")]
NO_FUSED_ATTENTION = ("deepseek_v3",)
HYBRIDS = {
    "Lfm2ForCausalLM": dict(layer_types=["conv", "full_attention"]),
    "Qwen3NextForCausalLM": dict(
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    ),
    "FalconH1ForCausalLM": dict(
        mamba_d_ssm=64, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8, mamba_d_head=16
    ),
}


class Pair(generating.Pair):
    def agree(self, *args, **kwargs):
        """In logits too, since a random model with tied embeddings repeats one token."""
        result = super().agree(*args, **kwargs)
        kwargs |= {"output_logits": True, "return_dict_in_generate": True}
        ours, theirs = self.results(*args, **kwargs)
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
        return result


def seeded(kind, config, device="cpu"):
    model = kind(config).eval()
    _randomise(model)
    model.generation_config.eos_token_id = None
    return model.to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DECODERS)
def test_each_decoder_of_the_zoo(name, device):
    pair, known = Pair(built(name, device)), len(opgraft.reports())
    pair.agree()
    (report,) = opgraft.reports()[known:]
    assert report.fused["linear"] == ZOO[name].sites["linear"]
    assert report.fused["decode_attention"] == 2 * (name not in NO_FUSED_ATTENTION)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [n if n == "gemma3" else pytest.param(n, marks=pytest.mark.exhaustive) for n in DECODERS],
)
def test_with_inductors_code_and_the_default_options(name, device):
    stock, fast = built(name, device), opgraft.accelerate(built(name, device))
    known = len(opgraft.reports())
    for length in (6, 300):
        ids = torch.randint(3, 160, (2, length), device=device)
        given = {"attention_mask": torch.ones_like(ids).triu(), "max_new_tokens": 9}
        assert fast.generate(ids, **given).equal(stock.generate(ids, **given))
    (report,) = opgraft.reports()[known:]
    assert not report.notes
    places = {site.location.partition(" ")[0] for site in report.sites if "(" in site.location}
    assert places <= dict(stock.named_modules()).keys() and any(".1." in path for path in places)


def talk(pair):
    """Two turns on one cache. The first ends at an end token."""
    texts, settings = [], {"max_new_tokens": 9, "repetition_penalty": 5.0}
    unended = pair.stock.generate(**prompts(pair.stock, 1), **settings)
    settings["return_dict_in_generate"] = True
    for generate in (pair.run, pair.stock.generate):
        first = generate(**prompts(pair.stock, 1), eos_token_id=int(unended[0, -2]), **settings)
        ids = torch.cat([first.sequences, first.sequences[:, :2]], 1)
        given = {"attention_mask": torch.ones_like(ids), CACHE: first[CACHE], "output_logits": True}
        second = generate(ids, **given, **settings)
        texts.append((second.sequences, second.logits))
    torch.testing.assert_close(*texts, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gemma3", *HYBRIDS])
def test_sliding_and_recurrent_caches_come_back_as_stock_leaves_them(name, device, monkeypatch):
    monkeypatch.setattr(loop, "_RUN_AHEAD_ON", (device,))
    pair = Pair(built(name, device, **HYBRIDS.get(name, {})))
    talk(pair)
    if name == "Lfm2ForCausalLM":
        pair.agree()


def test_a_model_with_no_attention():
    config = transformers.MambaConfig(**TOKENS, hidden_size=32, num_hidden_layers=2)
    Pair(seeded(transformers.MambaForCausalLM, config)).agree()


def test_a_window_that_only_the_cache_applies():
    Pair(built("LlamaForCausalLM", sliding_window=8)).agree(rows=1)


ROPES = {
    "longrope": dict(
        short_factor=[1.0] * 16, long_factor=[7.0] * 16, original_max_position_embeddings=10
    ),
    "dynamic": dict(factor=8.0),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Phi3ForCausalLM"])
def test_longrope_before_across_and_past_its_threshold(name, device):
    """Phi-3 also drops its cache there, and reads the whole text again."""
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **ROPES["longrope"]}
    own = {"original_max_position_embeddings": 10} if "Phi3" in name else {}
    pair = Pair(built(name, device, rope_parameters=rope, max_position_embeddings=64, **own))
    pair.agree(rows=1, max_new_tokens=4)
    if own and CACHE != "cache":  # transformers 5.17 drops it at every step from there on.
        with pytest.warns(match="keeps no cache between its steps"):
            pair.agree(rows=1, max_new_tokens=16, stock_steps=11)
    else:
        pair.agree(rows=1, max_new_tokens=16, stock_steps=1)
    pair.agree(torch.randint(3, 160, (1, 20), device=device))
    pair.agree(rows=1, max_new_tokens=4)


@pytest.mark.parametrize("device", DEVICES)
def test_dynamic_rope_is_stocks_past_its_threshold(device):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, **ROPES["dynamic"]}
    pair = Pair(built("LlamaForCausalLM", device, rope_parameters=rope, max_position_embeddings=10))
    with pytest.warns(match="a dynamic RoPE changes with every token past 10"):
        pair.agree(rows=1, max_new_tokens=16, stock_steps=11)
    pair.agree(rows=1, max_new_tokens=4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_peft_adapter_that_is_switched_turned_off_and_merged(device):
    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32)
        model = peft.get_peft_model(built(device=device), config)
        model.add_adapter("other", config)
        return model.eval()

    pair = Pair(adapted())
    first = pair.agree(rows=1)
    assert opgraft.reports()[-1].fused["linear"] == 15 + 8
    known = len(opgraft.reports())
    pair.both(lambda model: model.set_adapter("other"))
    second = pair.agree(rows=1)
    assert len(opgraft.reports()) == known
    with pair.stock.disable_adapter(), pair.fast.disable_adapter():
        bare = pair.agree(rows=1)
    assert len({str(ids) for ids in (first, second, bare)}) == 3
    pair.stock, pair.fast = pair.stock.merge_and_unload(), pair.fast.merge_and_unload()
    assert pair.agree(rows=1).equal(second)


def test_a_peft_prompt_before_a_padded_batch():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    Pair(peft.get_peft_model(built(), config).eval()).agree()


@pytest.mark.parametrize("device", DEVICES)
def test_the_text_of_a_vision_language_model(device):
    """Its tokens have three positions each, which an image moves apart."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    vision = dict(depth=1, embed_dim=32, hidden_size=128, num_heads=2, patch_size=2)
    marks = dict(image_token_id=150, video_token_id=151, vision_start_token_id=152)
    config = transformers.Qwen2VLConfig(
        text_config=GQA | {"rope_parameters": rope}, vision_config=vision, **marks
    )
    pair = Pair(seeded(transformers.Qwen2VLForConditionalGeneration, config, device))
    known = len(opgraft.reports())
    for side in (4, 6):
        ids = torch.tensor([[5, 152, *[150] * (side * side // 4), 9, 17]], device=device)
        pair.agree(
            input_ids=ids,
            mm_token_type_ids=(ids == 150).int(),
            pixel_values=torch.randn(side * side, 24, device=device),
            image_grid_thw=torch.tensor([[1, side, side]], device=device),
        )
    (report,) = opgraft.reports()[known:]
    assert report.fused["decode_attention"] == 2


@pytest.mark.parametrize("device", DEVICES)
def test_t5_with_inputs_of_any_length(device):
    model = built("t5", device)
    model.generation_config.decoder_start_token_id = 0
    pair, known = Pair(model), len(opgraft.reports())
    pair.agree(repetition_penalty=3.0)
    ids = torch.randint(3, 160, (3, 40), device=device)
    pair.agree(ids, attention_mask=torch.ones_like(ids).triu(), repetition_penalty=3.0)
    assert len(opgraft.reports()) == known + 1


@pytest.mark.parametrize("device", DEVICES)
def test_whisper_whose_own_generate_calls_the_usual_one(device):
    sizes = dict(d_model=64, num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1)
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    config = transformers.WhisperConfig(**TOKENS, **sizes, begin_suppress_tokens=[5])
    model = seeded(transformers.WhisperForConditionalGeneration, config, device)
    model.generation_config.eos_token_id = 2
    given = {"attention_mask": torch.ones(2, 20, device=device), "repetition_penalty": 2.0}
    result = Pair(model).agree(torch.randn(2, 8, 20, device=device), **given)
    assert result.shape == (2, 12) and opgraft.reports()[-1].fused["decode_attention"] == 4


def branching(self, x):
    return x * 2 if x.sum() > 0 else x


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def accumulating(self, x):
    return x * self.total.add_(1)


def through_numpy(self, x):
    return torch.from_numpy(x.numpy() * 2)


def unlike_when_compiled(self, x):
    return -x if torch.compiler.is_compiling() else x


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (branching, r"test_models.py:\d+ depends on a tensor's values"),
        (counting, "changes its own attributes"),
        (accumulating, r"test_models.py:\d+ writes to a tensor of the model"),
        (lambda self, x: torch.dropout(x, 0.5, True), "draws random numbers"),
        (through_numpy, r"its step failed at test_models.py:\d+ with RuntimeError"),
        (unlike_when_compiled, "logits are off by"),
    ],
)
def test_a_step_that_cannot_be_recorded_is_stocks_and_says_why(forward, reason):
    model = built()
    odd = type("Odd", (torch.nn.Module,), {"forward": forward})()
    odd.register_buffer("total", torch.zeros(()))
    model.model.norm = torch.nn.Sequential(model.model.norm, odd)
    pair = Pair(model, strict=False)
    results = []
    with pytest.warns(match=reason):
        for one in (pair.fast, pair.stock):
            torch.manual_seed(0)
            with without_codegen():
                results.append(one.generate(IDS[1:2], max_new_tokens=6, do_sample=True).tolist())
    assert results[0] == results[1]
