import copy
import itertools

import pytest
import torch
from devices import DEVICES
from generating import Pair, prompts
from mixtures import FAMILIES, IMPLEMENTATIONS, family
from transformers.integrations import finegrained_fp8, moe

import opgraft

IN_CI = [("Qwen3Moe", "batched_mm"), ("GptOss", "grouped_mm")]


def built(name, implementation, device, dtype=torch.float32, **changes):
    model = family(name, implementation, **changes).build(dtype).model.to(device)
    model.generation_config.eos_token_id = None
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        pytest.param(*own, marks=[pytest.mark.exhaustive] * (own not in IN_CI))
        for own in itertools.product(FAMILIES, IMPLEMENTATIONS)
    ],
)
def test_each_family_makes_the_stock_tokens(name, implementation, device):
    Pair(built(name, implementation, device), policy="profitable").agree(rows=1)
    fused = opgraft.reports()[-1].fused
    assert fused["routing"] == fused["routed_experts"] == 1
    assert fused["decode_attention"] == ("Deepseek" not in name)


def test_latent_attention_says_what_is_left():
    Pair(built("DeepseekV3", "grouped_mm", "cpu")).agree(rows=1)
    (site,) = (site for site in opgraft.reports()[-1].sites if site.pattern == "decode_attention")
    assert not site.fused and "latent" in site.reason


def test_the_eager_loop_names_its_remedy():
    model = opgraft.accelerate(built("Mixtral", "eager", "cpu"))
    with pytest.warns(match='without the compiled step.*experts_implementation.*"grouped_mm"'):
        model.generate(**prompts(model, 1), max_new_tokens=3)


def in_fp8(model):
    """As transformers loads such a checkpoint. The model's own experts get the same values."""
    twin, kind = copy.deepcopy(model), type("FP8Experts", (finegrained_fp8.FP8Experts,), {})
    packed = moe.use_experts_implementation(kind)(twin.config, (16, 32)).to(model.device)
    for name, stack in model.model.layers[0].mlp.experts.named_parameters():
        scale = getattr(packed, f"{name}_scale_inv").uniform_(0.01, 0.02)
        spread = scale.repeat_interleave(16, 1).repeat_interleave(32, 2)
        stack.copy_(getattr(packed, name).copy_(stack / spread).float() * spread)
    twin.model.layers[0].mlp.experts = packed.requires_grad_(False)
    return twin


@pytest.mark.parametrize("device", DEVICES)
def test_block_fp8_experts_stay_packed(device):
    dense = built("Qwen3Moe", "grouped_mm", device, moe_intermediate_size=64)
    pair = Pair(in_fp8(dense))
    pair.stock = dense
    pair.agree(rows=1)
    (site,) = (site for site in opgraft.reports()[-1].sites if site.pattern == "routed_experts")
    assert site.fused and "quantised fp8" in site.problem
    experts = pair.fast.model.layers[0].mlp.experts
    assert copy.deepcopy(experts).forward is not experts.forward
    opgraft.restore(pair.fast)
    assert "forward" not in vars(experts)
