"""llama.cpp as a peer: a Llama's weights as a GGUF file, and its own benchmark on that file."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

PROGRAM = "llama-batched-bench"
_TRIES = 8
"""It may exit before its logger has written the result."""


def find(folder: Path | None) -> str:
    if program := shutil.which(PROGRAM, path=folder):
        return program
    raise SystemExit(
        f"{PROGRAM} is not {f'in {folder}' if folder else 'on PATH'}. Build llama.cpp for this CPU "
        "with cmake's -DGGML_NATIVE=ON, and give its folder of programs as --llama-cpp"
    )


def write(model: Any, path: Path, kind: str = "BF16") -> None:
    """For timing only: queries and keys keep transformers' order of channels, not llama.cpp's."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(1 << 13)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored_as, quantised = gguf.GGMLQuantizationType[kind], {}
    for own_name, weight in model.named_parameters():
        name = names.get_name(own_name, try_suffixes=[".weight"])
        if weight.ndim == 1:
            writer.add_tensor(name, weight.float().numpy())
        elif kind == "BF16":
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=stored_as)
        else:  # It is slow, so one of each shape stands for all.
            if weight.shape not in quantised:
                quantised[weight.shape] = gguf.quants.quantize(weight.float().numpy(), stored_as)
            writer.add_tensor(name, quantised[weight.shape], raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def step_ms(
    program: str, path: Path, threads: int, batch: int, prompt: int, steps: int, flash: str
) -> float:
    """`flash` is `on` or `off`, for its flash attention. It picks no tokens."""
    sizes = {"-t": threads, "-npl": batch, "-npp": prompt, "-ntg": steps}
    sizes["-c"] = batch * (prompt + steps + 256)
    command = [program, "-m", path, "-fa", flash, "--output-format", "jsonl"]
    command += [str(word) for pair in sizes.items() for word in pair]
    for _ in range(_TRIES):
        ran = subprocess.run(command, capture_output=True, text=True, check=False)
        if rows := [line for line in ran.stdout.splitlines() if line.startswith("{")]:
            return json.loads(rows[0])["t_tg"] / steps * 1e3
    raise RuntimeError(f"{PROGRAM} ended with status {ran.returncode}: {ran.stderr[-2000:]}")
