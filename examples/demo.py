"""Makes text with SmolLM2-135M, by transformers' `generate` and through opgraft, and times both."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from decode_loop import DecodeLoop
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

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
NEW_TOKENS, CACHE_LENGTH = 64, 128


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


def timed(generate: Callable[[int], torch.Tensor]) -> tuple[list[int], float]:
    """The new tokens, and how many were made in a second once the prompt was read."""
    seconds = []
    for count in (2, 1, 1 + NEW_TOKENS):  # The first run warms up.
        start = time.perf_counter()
        ids = generate(count)[0].tolist()
        seconds.append(time.perf_counter() - start)
    return ids, NEW_TOKENS / (seconds[2] - seconds[1])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    model, prompt, show = load()
    if on_gpu:
        model, prompt = model.cuda(), prompt.cuda()

    print("Compiling, which takes a minute or two the first time.", flush=True)
    # The planner cannot see that the loop replays its launches, and would leave small ops alone.
    options = {"policy": "always" if on_gpu else "profitable"}
    compiler = partial(torch.compile, backend="opgraft", options=options)
    grafted = DecodeLoop(model, compiler, length=CACHE_LENGTH, capture=on_gpu)
    print("", *opgraft.reports(), "", sep="\n")

    def stock(count: int) -> torch.Tensor:
        ids = model.generate(prompt, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return ids[:, prompt.shape[1] :]

    stock_ids, stock_rate = timed(stock)
    _, eager_rate = timed(partial(DecodeLoop(model, length=CACHE_LENGTH).generate, prompt))
    ids, rate = timed(partial(grafted.generate, prompt))
    print(f"generate: {show(stock_ids)}\n\nopgraft:  {show(ids)}\n")
    if ids != stock_ids:
        print(
            "The texts differ. In bf16 the order of sums decides between tokens that nearly tie.\n"
        )
    where = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"Tokens a second on {where}:")
    print(f"  transformers' generate, eager {stock_rate:7.1f}")
    print(f"  the lean loop, eager          {eager_rate:7.1f} ({eager_rate / stock_rate:.2f}x)")
    print(f"  the lean loop, opgraft        {rate:7.1f} ({rate / stock_rate:.2f}x)")


if __name__ == "__main__":
    main()
