"""Generates text with SmolLM2-135M, eagerly and through opgraft, and compares the speed."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, StaticCache

import opgraft

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
ARCHITECTURE = LlamaConfig(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=49152,
    tie_word_embeddings=True,
)
QUESTION = "Explain in a few sentences why the sky is blue."
NEW_TOKENS = 64


def load() -> tuple[Any, torch.Tensor, Callable[[list[int]], str]]:
    """The model, a prompt, and a way to show what it generates."""
    try:
        model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    except OSError as error:
        print(f"Could not load {REPOSITORY} from the hub: {str(error).splitlines()[0]}")
        print("Using the same architecture with seeded weights, so the text is token numbers.")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(ARCHITECTURE, dtype=torch.bfloat16).eval()
        return model, torch.randint(ARCHITECTURE.vocab_size, (1, 40)), str

    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(f"> {QUESTION}")
    return (
        model,
        prompt["input_ids"],
        lambda ids: tokenizer.decode(ids).split(tokenizer.eos_token)[0],
    )


def generate(
    model: Any, step: Callable[..., Any], prompt: torch.Tensor, cache: StaticCache
) -> tuple[list[int], float]:
    """Greedy tokens, and how many of them `step` made in a second."""
    cache.reset()
    tokens = [model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)]
    torch.get_device_module(prompt.device).synchronize()
    start = time.perf_counter()
    for _ in range(NEW_TOKENS):
        tokens.append(step(tokens[-1], past_key_values=cache).logits.argmax(-1))
    ids = torch.cat(tokens, dim=1)[0].tolist()
    return ids, NEW_TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    model, prompt, show = load()
    if on_gpu:
        model, prompt = model.cuda(), prompt.cuda()
    cache = StaticCache(model.config, max_cache_len=128)

    print("Compiling, which takes a minute or two the first time.", flush=True)
    compiled = torch.compile(model, backend="opgraft", mode="reduce-overhead" if on_gpu else None)
    generate(model, compiled, prompt, cache)
    print("", *opgraft.reports(), "", sep="\n")

    eager_ids, eager_rate = generate(model, model, prompt, cache)
    ids, rate = generate(model, compiled, prompt, cache)
    print(f"eager:   {show(eager_ids)}\n\nopgraft: {show(ids)}\n")
    if ids != eager_ids:
        print(
            "The texts differ. In bf16 the order of sums decides between tokens that nearly tie.\n"
        )
    where = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"Tokens a second on {where}: eager {eager_rate:.1f}, opgraft {rate:.1f}", end=" ")
    print(f"({rate / eager_rate:.2f}x)")


if __name__ == "__main__":
    main()
