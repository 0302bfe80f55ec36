"""SmolLM2-135M from its ONNX export, through `opgraft.rewrite`, to generated text.

python examples/onnx_llm.py --folder build --prompt "The capital of France is"
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import export_llm
import numpy as np
import onnxruntime
from transformers import AutoTokenizer

import opgraft

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"


def empty_cache(session: onnxruntime.InferenceSession) -> dict[str, np.ndarray]:
    past = (value for value in session.get_inputs() if value.name.startswith("past."))
    return {v.name: np.zeros((1, v.shape[1], 0, v.shape[3]), np.float32) for v in past}


def feeds_for(ids: list[int], cache: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    seen = next(iter(cache.values())).shape[2]
    return {
        "input_ids": np.array([ids]),
        "attention_mask": np.ones((1, seen + len(ids)), np.int64),
        "position_ids": np.arange(seen, seen + len(ids))[None],
        **cache,
    }


def generate(session: onnxruntime.InferenceSession, prompt: list[int], count: int) -> list[int]:
    """Greedy decoding."""
    cache, ids = empty_cache(session), []
    for _ in range(count):
        logits, *present = session.run(None, feeds_for(ids[-1:] or prompt, cache))
        cache = dict(zip(cache, present, strict=True))
        ids.append(int(logits[0, -1].argmax()))
    return ids


def exported(repository: str, folder: Path) -> Path:
    """An earlier export in the folder is used again."""
    path = folder / f"{Path(repository).name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        export_llm.export(repository, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REPOSITORY)
    parser.add_argument("--folder", type=Path, default=Path("build"))
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()

    source = exported(arguments.model, arguments.folder)
    rewritten = source.with_suffix(".opgraft.onnx")
    print(opgraft.rewrite(source, rewritten))

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer(arguments.prompt).input_ids
    for name, session in (
        ("onnxruntime", onnxruntime.InferenceSession(source)),
        ("opgraft", opgraft.inference_session(rewritten)),
    ):
        start = time.perf_counter()
        ids = generate(session, prompt, arguments.tokens)
        rate = len(ids) / (time.perf_counter() - start)
        print(f"\n{name}, {rate:.0f} tokens a second:\n{tokenizer.decode(prompt + ids)}")


if __name__ == "__main__":
    main()
