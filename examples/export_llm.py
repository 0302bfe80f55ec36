"""Exports one step of a causal language model to ONNX, with a KV cache and dynamic axes.

python examples/export_llm.py HuggingFaceTB/SmolLM2-135M model.onnx
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class Step(torch.nn.Module):
    """Takes and returns the cache as plain tensors: a key and a value for each layer."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = DynamicCache(config=self.model.config)
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        # The cache goes by position, since transformers is renaming that argument.
        logits = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(name: str, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    config = model.config
    layers = range(config.num_hidden_layers)
    cached = [f"{layer}.{part}" for layer in layers for part in ("key", "value")]
    # Sizes of 0 and 1 would be taken for constants.
    ids, positions = torch.ones(2, 3, dtype=torch.int64), torch.arange(5, 8).repeat(2, 1)
    with torch.no_grad():
        model(torch.ones(2, 5, dtype=torch.int64), None, None, cache := DynamicCache(config=config))
    past = [tensor.clone() for layer in cache.layers for tensor in (layer.keys, layer.values)]
    new = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        Step(model).eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), positions, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{n}" for n in cached)],
        output_names=["logits", *(f"present.{n}" for n in cached)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(past)),
        opset_version=18,
        verbose=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="A model of Llama's kind, on the hub or in a folder.")
    parser.add_argument("path", type=Path, help="The file to write.")
    arguments = parser.parse_args()
    print("Exporting, which takes some minutes.", flush=True)
    export(arguments.name, arguments.path)
    print(f"Wrote {arguments.path}.")
