"""One decode step of a bf16 language model with a static cache: eager, Inductor and opgraft.

python benchmarks/decode.py smollm2 --device cpu
python benchmarks/decode.py llama-1b --device cuda
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timing import DEFAULT_DEVICE, describe_machine, median_seconds, relative_error, seconds
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import opgraft

CACHE_LENGTH, PROMPT_TOKENS, STEPS = 256, 32, 32
LLAMA_1B = LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    tie_word_embeddings=True,
)


def load(name: str, device: str) -> Any:
    if name != "llama-1b":
        repository = "HuggingFaceTB/SmolLM2-135M-Instruct" if name == "smollm2" else name
        return AutoModelForCausalLM.from_pretrained(repository, dtype=torch.bfloat16).to(device)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LLAMA_1B, dtype=torch.bfloat16).eval()


class Decoder:
    """Feeds fixed tokens, so that every contender computes the same logits."""

    def __init__(self, model: Any, tokens: torch.Tensor, forward: Callable[..., Any]) -> None:
        self.model, self.forward, self.prompt = model, forward, tokens[:, :PROMPT_TOKENS]
        self.cache = StaticCache(model.config, max_cache_len=CACHE_LENGTH)
        self.steps = [token.clone() for token in tokens[:, PROMPT_TOKENS:].split(1, dim=1)]

    def prefill(self) -> None:
        self.cache.reset()
        self.model(self.prompt, past_key_values=self.cache)

    def step(self, token: torch.Tensor) -> torch.Tensor:
        return self.forward(token, past_key_values=self.cache).logits

    def logits(self) -> torch.Tensor:
        self.prefill()
        return torch.cat([self.step(token).clone() for token in self.steps])

    def seconds_per_step(self) -> float:
        self.prefill()
        device = self.prompt.device.type
        return seconds(lambda: [self.step(token).shape for token in self.steps], device) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="smollm2, llama-1b (seeded weights), or a hub name or folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--mode", help="Inductor's mode; on a GPU, reduce-overhead by default")
    parser.add_argument("--policy", nargs="+", default=["profitable"])
    arguments = parser.parse_args()
    device = arguments.device
    mode = arguments.mode or ("reduce-overhead" if device == "cuda" else "default")

    model = load(arguments.model, device)
    shape = (arguments.batch, PROMPT_TOKENS + STEPS)
    decoder = partial(Decoder, tokens=torch.randint(model.config.vocab_size, shape, device=device))
    wide = copy.deepcopy(model).float()
    exact = decoder(wide, forward=wide).logits()
    del wide

    compiled = partial(torch.compile, model, fullgraph=True)
    forwards = {"eager": model, "Inductor": compiled(mode=mode)}
    for policy in arguments.policy:
        options = {"mode": mode, "policy": policy, "strict": True}
        forwards[f"opgraft, {policy}"] = compiled(backend="opgraft", options=options)
    decoders = {name: decoder(model, forward=forward) for name, forward in forwards.items()}
    errors, first_call = {}, {}
    for name, contender in decoders.items():
        start = time.perf_counter()
        errors[name] = relative_error(contender.logits(), exact)
        first_call[name] = time.perf_counter() - start
    times = median_seconds({name: d.seconds_per_step for name, d in decoders.items()}, rounds=9)

    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    fastest_peer = min(times["eager"], times["Inductor"])
    print(f"{describe_machine(device)}, {arguments.model}, batch {arguments.batch}, mode {mode}")
    print(*(str(report).splitlines()[0] for report in opgraft.reports()), sep="\n")
    print(f"{'':20} {'ms a step':>10} {'GB/s':>7} {'speed-up':>9} {'error':>9} {'first run':>10}")
    for name, step in times.items():
        print(
            f"{name:20} {step * 1e3:10.3f} {weight_bytes / step / 1e9:7.1f} "
            f"{fastest_peer / step:8.2f}x {errors[name]:9.2e} {first_call[name]:8.0f} s"
        )
    print("Speed-up is over the faster peer. Error is the logits' relative L2 distance from fp32.")
    assert all(error <= 2 * errors["eager"] for error in errors.values())


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        main()
