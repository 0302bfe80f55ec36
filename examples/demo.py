"""Makes text with SmolLM2-135M through an accelerated `generate`, and times it beside stock."""

from __future__ import annotations

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TextStreamer, pipeline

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
QUESTIONS = ["Explain in a few sentences why the sky is blue.", "What is the capital of France?"]
TIMED_TOKENS = 128


def load() -> tuple[Any, Any]:
    """The model, and its tokenizer if the hub can be reached."""
    try:
        model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.bfloat16)
        return model, AutoTokenizer.from_pretrained(REPOSITORY)
    except OSError as error:
        print(f"Could not load {REPOSITORY} from the hub: {str(error).splitlines()[0]}")
        print("Using the same architecture with seeded weights, so there is no text to show.")
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(ARCHITECTURE, dtype=torch.bfloat16).eval(), None


def tokens_a_second(model: Any) -> float:
    """Of a whole call, after one that warms up."""
    ids = torch.arange(100, 132, device=model.device)[None]
    for count in (4, TIMED_TOKENS):
        start = time.perf_counter()
        model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False).tolist()
    return TIMED_TOKENS / (time.perf_counter() - start)


def show_text(model: Any, tokenizer: Any) -> None:
    first, *prompts = ([{"role": "user", "content": question}] for question in QUESTIONS)
    inputs = tokenizer.apply_chat_template(first, add_generation_prompt=True, return_tensors="pt")
    inputs = inputs.to(model.device)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    print(f"> {QUESTIONS[0]}")
    model.generate(**inputs, max_new_tokens=200, do_sample=True, top_p=0.9, streamer=streamer)
    for (answer,) in pipeline("text-generation", model=model, tokenizer=tokenizer)(prompts):
        question, reply = (turn["content"] for turn in answer["generated_text"][-2:])
        print(f"\n> {question}\n{reply}")


def main() -> None:
    on_gpu, (model, tokenizer) = torch.cuda.is_available(), load()
    stock_rate = tokens_a_second(model.to("cuda" if on_gpu else "cpu"))

    model = opgraft.accelerate(model)
    rate = tokens_a_second(model)
    print(*opgraft.reports(), "", sep="\n")
    if tokenizer:
        torch.manual_seed(0)
        show_text(model, tokenizer)

    where = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"\nTokens a second through generate, on {where}:")
    print(f"  stock       {stock_rate:7.1f}")
    print(f"  accelerated {rate:7.1f} ({rate / stock_rate:.2f}x)")


if __name__ == "__main__":
    main()
