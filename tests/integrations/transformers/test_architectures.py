"""Every causal language model of transformers that can be made small gives stock's logits."""

import warnings

import pytest
import torch
from both_hosts import without_codegen
from generating import counting_steps, prompts
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from zoo import TOKENS, _randomise

import opgraft

SIZES = {
    **TOKENS,
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok", "decoder_layers"], 2),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "rotary_dim"], 8),
    **dict.fromkeys(["mamba_n_heads", "mamba_d_state", "mamba_chunk_size"], 8),
    **dict.fromkeys(["head_dim", "mamba_d_head", "kv_lora_rank", "q_lora_rank"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "decoder_ffn_dim"], 96),
    "is_decoder": True,
}


def small(family):
    usual = AutoConfig.for_model(family)
    sizes = {name: size for name, size in SIZES.items() if getattr(usual, name, None) is not None}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = 4
    config = AutoConfig.for_model(family, **sizes)
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 3e7
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    _randomise(model)
    return model


def logits_of(model):
    settings = dict(min_new_tokens=12, max_new_tokens=12, do_sample=False, output_logits=True)
    result = model.generate(**prompts(model, 2), **settings, return_dict_in_generate=True)
    return torch.stack(result.logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_it_takes_the_compiled_step_or_says_why_not(family):
    try:
        expected = logits_of(model := small(family))
        assert expected.isfinite().all()
    except Exception:
        pytest.skip("stock transformers does not run it at these sizes")
    with warnings.catch_warnings(record=True) as caught, counting_steps() as steps:
        warnings.simplefilter("always")
        with without_codegen():
            logits = logits_of(opgraft.accelerate(model, policy="always", strict=True))
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
    says_why = any("without the compiled step" in str(w.message) for w in caught)
    assert says_why != (steps == {"all": 11, "stock": 0})
