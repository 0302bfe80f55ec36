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
    "Qwen3-1.7B": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, True),
    "Gemma-3-1B": ("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, True),
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
}
TINY = (256, 512, 2, 4, 2, 64, 1024, True)
EXTRAS = {"gemma3_text": {"sliding_window": 512}}


@dataclass(frozen=True)
class Model:
    name: str
    device: str
    tiny: bool = False

    def config(self) -> Any:
        family, *sizes = SHAPES[self.name]
        named = dict(zip(SIZES.split(), TINY if self.tiny else sizes, strict=True))
        return AutoConfig.for_model(family, **named, **EXTRAS.get(family, {}))

    def build(self, device: str | None = None, config: Any = None) -> Any:
        config = config or self.config()
        with torch.device(device or self.device):
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def process_bytes(self) -> float:
        """The weights, with room for a CUDA context, the checks and Inductor's autotuning."""
        return 1.08 * sum(weight.nbytes for weight in self.build("meta").parameters()) + 1.8e9


def random_tokens(model: Any, batch: int, count: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, count), device=model.device)
