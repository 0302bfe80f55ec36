"""SmolLM2-135M in 4 bits, from onnxruntime-genai's builder through `opgraft rewrite` to text.

pip install onnxruntime-genai
python examples/genai_llm.py --folder build --prompt "The capital of France is"
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from pathlib import Path

import onnxruntime_genai as genai

import opgraft

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"


def built(repository: str, folder: Path) -> Path:
    """An earlier build in the folder is used again."""
    path = folder / f"{Path(repository).name}-int4"
    if not (path / "genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        source = ["-i" if Path(repository).is_dir() else "-m", repository]
        how = ["-e", "cpu", "-p", "int4", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *source, "-o", path, "-c", folder / "cache", *how], check=True)
    return path


def generate(model: genai.Model, prompt: list[int], count: int) -> list[int]:
    """Greedy decoding. Nothing here knows of opgraft: the folder's config names our library."""
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(prompt) + count, do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REPOSITORY)
    parser.add_argument("--folder", type=Path, default=Path("build"))
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=60)
    arguments = parser.parse_args()

    source = built(arguments.model, arguments.folder)
    rewritten = source.with_name(f"{source.name}-opgraft")
    print(opgraft.rewrite(source, rewritten, verify=True))

    for name, folder in (("onnxruntime", source), ("opgraft", rewritten)):
        model = genai.Model(str(folder))
        tokenizer = genai.Tokenizer(model)
        prompt = tokenizer.encode(arguments.prompt).tolist()
        start = time.perf_counter()
        ids = generate(model, prompt, arguments.tokens)
        rate = len(ids) / (time.perf_counter() - start)
        print(f"\n{name}, {rate:.0f} tokens a second:\n{tokenizer.decode(prompt + ids)}")


if __name__ == "__main__":
    main()
