"""The shapes of public language models, with seeded random weights in bf16."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
SIZES += " num_key_value_heads head_dim vocab_size tie_word_embeddings"
SHAPES = {
    "Llama-3.2-1B": ("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "Llama-3.1-8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "Qwen2.5-1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True),
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True),
    "Qwen3-1.7B": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, True),
    "Pythia-1.4B": ("gpt_neox", 2048, 8192, 24, 16, 16, 128, 50304, False),
    "GPT-2 XL": ("gpt2", 1600, 6400, 48, 25, 25, 64, 50257, True),
    "Whisper large-v3's decoder": ("whisper", 1280, 5120, 32, 20, 20, 64, 51866, True),
    "Gemma-2-2B": ("gemma2", 2304, 9216, 26, 8, 4, 256, 256000, True),
    "Gemma-3-1B": ("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, True),
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, False),
    "gpt-oss-20b": ("gpt_oss", 2880, 2880, 24, 64, 8, 64, 201088, False),
    "DeepSeek-V2-Lite": ("deepseek_v2", 2048, 10944, 27, 16, 16, 64, 102400, False),
    "Granite-1B-A400M": ("granitemoe", 1024, 512, 24, 16, 8, 64, 49152, True),
}
TINY = (256, 512, 2, 4, 2, 64, 1024, True)
EXTRAS: dict[str, dict[str, Any]] = {
    "gemma3_text": {"sliding_window": 512},
    "gemma2": {"attn_implementation": "eager"},  # transformers' sdpa drops the cap on the scores.
    "whisper": {"pad_token_id": 0, "max_source_positions": 1500},
    "qwen3_moe": dict(
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True
    ),
    "gpt_oss": dict(num_local_experts=32, num_experts_per_tok=4),
    "deepseek_v2": dict(
        n_routed_experts=64, num_experts_per_tok=6, moe_intermediate_size=1408, n_shared_experts=2
    )
    | dict(q_lora_rank=None, first_k_dense_replace=0),
    "granitemoe": dict(num_local_experts=32, num_experts_per_tok=8),
}
OWN_NAMES = {
    "gpt2": {"intermediate_size": "n_inner"},
    "whisper": {
        "intermediate_size": "decoder_ffn_dim",
        "num_hidden_layers": "decoder_layers",
        "num_attention_heads": "decoder_attention_heads",
    },
}
TINY_EXTRAS = {"moe_intermediate_size": 64, "num_experts": 16, "n_routed_experts": 16}


@dataclass(frozen=True)
class Model:
    name: str
    device: str
    tiny: bool = False
    layers: int | None = None
    """With fewer than it has, its vocabulary is cut in the same proportion."""

    def config(self) -> Any:
        family, *sizes = SHAPES[self.name]
        named = dict(zip(SIZES.split(), TINY if self.tiny else sizes, strict=True))
        if self.layers and not self.tiny:
            share = self.layers / named["num_hidden_layers"]
            named |= {"num_hidden_layers": self.layers}
            named |= {"vocab_size": 64 * round(named["vocab_size"] * share / 64)}
        extras = EXTRAS.get(family, {})
        if self.tiny:
            extras = {name: TINY_EXTRAS.get(name, own) for name, own in extras.items()}
            if sizes[3] == sizes[4]:
                named["num_key_value_heads"] = named["num_attention_heads"]
        for name, own in OWN_NAMES.get(family, {}).items():
            named[own] = named[name]
        return AutoConfig.for_model(family, **named, **extras)

    def build(self, device: str | None = None, config: Any = None) -> Any:
        config = config or self.config()
        with torch.device(device or self.device):
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def process_bytes(self) -> float:
        """The weights, with room for a CUDA context, the checks and Inductor's autotuning."""
        return 1.08 * sum(weight.nbytes for weight in self.build("meta").parameters()) + 1.8e9


def random_tokens(model: Any, batch: int, count: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, count), device=model.device)
