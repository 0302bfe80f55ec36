"""The ONNX language models that hubs hold, rewritten, beside stock onnxruntime on the source file.

python benchmarks/onnx_llms.py --optimum optimum-env/bin/optimum-cli --keep models
python benchmarks/onnx_llms.py genai --model SmolLM2-135M
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import transformers
from language_models import Model
from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic
from results import Recorder, Row, Table, argument_parser, at_least, at_most
from timing import medians

import opgraft
from opgraft.targets.detect_cpu import cpu_features

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
MODELS = ("SmolLM2-135M", "Llama-3.2-1B")
THREADS, PROMPT, STEPS, ROUNDS = 2, 128, 24, 7
_PAUSE_SECONDS = 0.1


class Kind(NamedTuple):
    text: str
    token: float
    prompt: float
    """These two are its targets."""
    pasts: tuple[int, ...] = (64,)


KINDS = {
    "genai": Kind("genai int4", 1.3, 0.95),
    "q4": Kind("4 bits", 1.8, 0.95),
    "int8": Kind("dynamic int8", 1.2, 0.95),
    "fp32": Kind("optimum fp32", 2, 1, (64, 1000)),
}
METHOD = (
    "SmolLM2-135M is pretrained, and Llama-3.2-1B's shape has random bf16 weights. The files are "
    "written by onnxruntime-genai's builder, by optimum, and by onnxruntime's quantisers from "
    f"optimum's file. Each contender has a process and {THREADS} threads, and all take turns for "
    f"{ROUNDS} rounds, of which the median counts. A token is the median of {STEPS} steps of a "
    "greedy loop after the stated past: onnxruntime-genai's own for its folder, and otherwise one "
    "that feeds each run's caches to the next with no copy. `stock` is the rewritten file without "
    "our library, and its memory is the process's peak."
)


class Files:
    """Each is made once, and kept in `folder`."""

    def __init__(self, name: str, folder: Path, optimum: str) -> None:
        self.name, self.folder, self.optimum = name, folder / name, optimum

    def _made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (folder := self.folder / name).exists():
            (partly := self.folder / f"{name}.partial").mkdir(parents=True, exist_ok=True)
            make(partly)
            partly.rename(folder)
        return folder

    def _checkpoint(self, folder: Path) -> None:
        pretrained = partial(transformers.AutoModelForCausalLM.from_pretrained, PRETRAINED)
        model = pretrained() if self.name in PRETRAINED else Model(self.name, "cpu").build()
        model.config.max_position_embeddings = 4096
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(PRETRAINED).save_pretrained(folder)

    def _write(self, kind: str, folder: Path) -> None:
        source, file = self._made("checkpoint", self._checkpoint), folder / "model.onnx"
        if kind == "genai":
            builder = [
                sys.executable,
                "-m",
                "onnxruntime_genai.models.builder",
                "-e",
                "cpu",
                "-p",
                "int4",
            ]
            paths = ["-i", source, "-o", folder, "-c", self.folder / "cache"]
            subprocess.run([*builder, *paths, "--extra_options", "hf_token=false"], check=True)
        elif kind == "fp32":
            task = ["--task", "text-generation-with-past", "--dtype", "fp32"]
            # Its merging of tied weights fails past 2 GB.
            task += ["--no-post-process"] * (self.name not in PRETRAINED)
            subprocess.run(
                [self.optimum, "export", "onnx", "-m", source, *task, folder], check=True
            )
        elif kind == "int8":
            quantize_dynamic(self.source("fp32"), file, use_external_data_format=True)
        else:
            dense = onnx.load(self.source("fp32"))
            quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(
                dense, block_size=32, is_symmetric=True
            )
            quantiser.process()
            quantiser.model.save_model_to_file(str(file), True)

    def source(self, kind: str) -> Path:
        folder = self._made(kind, partial(self._write, kind))
        return folder if kind == "genai" else folder / "model.onnx"


class GenaiLoop:
    def __init__(self, folder: Path, _: bool) -> None:
        import onnxruntime_genai as genai

        config, threads = genai.Config(str(folder)), {"intra_op_num_threads": THREADS}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
        self.genai, self.model = genai, genai.Model(config)

    def start(self, length: int) -> None:
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=2048, min_length=length + STEPS + 2)
        self.generator = self.genai.Generator(self.model, parameters)

    def prompt(self, ids: np.ndarray) -> None:
        self.generator.append_tokens(ids)
        self.generator.generate_next_token()

    def step(self) -> None:
        self.generator.generate_next_token()


class SessionLoop:
    def __init__(self, file: Path, with_library: bool) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = THREADS, 3
        self.session = (
            opgraft.inference_session if with_library else onnxruntime.InferenceSession
        )(file, options)
        self.inputs = [value for value in self.session.get_inputs() if "past" in value.name]
        self.outputs = [
            "logits",
            *(v.name.replace("past_key_values", "present") for v in self.inputs),
        ]

    def start(self, length: int) -> None:
        empty = (np.zeros((1, v.shape[1], 0, v.shape[3]), np.float32) for v in self.inputs)
        self.caches, self.length = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, empty)], 0

    def prompt(self, ids: np.ndarray) -> None:
        places = np.arange(self.length, self.length + len(ids))[None]
        self.length += len(ids)
        arrays = {
            "input_ids": ids[None],
            "position_ids": places,
            "attention_mask": np.ones((1, self.length), np.int64),
        }
        feeds = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in arrays.items()}
        feeds |= {value.name: cache for value, cache in zip(self.inputs, self.caches, strict=True)}
        logits, *self.caches = self.session.run_with_ort_values(self.outputs, feeds)
        self.token = logits.numpy()[0, -1:].argmax(-1)

    def step(self) -> None:
        self.prompt(self.token)


_loop: Any = None


def _load(path: Path, with_library: bool) -> None:
    global _loop
    _loop = (GenaiLoop if path.is_dir() else SessionLoop)(path, with_library)


def _ms(tokens: int, steps: int) -> float:
    """Of the prompt, or of a step after it."""
    time.sleep(_PAUSE_SECONDS)  # The threads of the one before still spin.
    _loop.start(tokens)
    times = [time.perf_counter()]
    for call in (partial(_loop.prompt, np.arange(1000, 1000 + tokens)), *[_loop.step] * steps):
        call()
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)[bool(steps) :])) * 1e3


def _peak_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1e3


def _without_library(folder: Path) -> Path:
    (bare := folder.with_name("bare")).mkdir()
    config = json.loads((folder / "genai_config.json").read_bytes())
    del config["model"]["decoder"]["session_options"]["custom_ops_library"]
    (bare / "genai_config.json").write_text(json.dumps(config))
    for file in folder.glob("model.onnx*"):
        (bare / file.name).hardlink_to(file)
    return bare


def _bytes_of(path: Path) -> int:
    return sum(
        file.stat().st_size for file in (path if path.is_dir() else path.parent).glob("model.onnx*")
    )


def rows(files: Files, key: str) -> Iterator[Row]:
    kind, source, context = KINDS[key], files.source(key), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=files.folder) as scratch, contextlib.ExitStack() as stack:
        fast = Path(scratch, source.name)
        fused = opgraft.rewrite(source, fast).fused
        layers = 4 * (key != "int8" or "avx512_vnni" in cpu_features())  # The policy leaves those.
        if fused["linear"] < layers * fused["decode_attention"] or not fused["decode_attention"]:
            raise AssertionError(f"too little was grafted: {fused}")
        stock = _without_library(fast) if fast.is_dir() else fast
        loads = {"source": (source, False), "opgraft": (fast, True), "stock": (stock, False)}
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in loads}

        def call(name: str, *given: Any) -> Any:
            return workers[name].submit(*given).result()

        for name, load in loads.items():
            call(name, _load, *load)
        work = {f"a token after {past}": (past, STEPS, kind.token) for past in kind.pasts}
        for label, (tokens, steps, least) in (
            work | {f"a prompt of {PROMPT}": (PROMPT, 0, kind.prompt)}
        ).items():
            ms = medians({name: partial(call, name, _ms, tokens, steps) for name in loads}, ROUNDS)
            peaks, gain = (
                {name: call(name, _peak_megabytes) for name in loads},
                ms["source"] / ms["opgraft"],
            )
            targets = [
                at_least("speed-up", gain, least),
                at_most("stock's time", ms["stock"] / ms["source"], 1.1),
                at_most("stock's memory", peaks["stock"] / peaks["source"], 1.1),
                at_most("size", _bytes_of(fast) / _bytes_of(source), 1),
            ]
            figures = {name: {"ms": ms[name], "peak_megabytes": peaks[name]} for name in loads}
            yield Row(
                f"{files.name}, {kind.text}, {label}",
                gain,
                f"{ms['opgraft']:.3g} ms against {ms['source']:.3g}",
                targets,
                figures,
            )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)}")
    parser.add_argument("--model", choices=MODELS, help="only this one")
    parser.add_argument("--optimum", default="optimum-cli", help="it needs an older transformers")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the source files, to use them again"
    )
    arguments = parser.parse_args()
    if unknown := {*arguments.kinds} - {*KINDS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    arguments.device = "cpu"
    recorder = Recorder("onnx-llms", Table("ONNX language models", "Speed-up", METHOD), arguments)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [arguments.model] if arguments.model else MODELS:
            for key in arguments.kinds or KINDS:
                with recorder.attempt(f"{name}, {KINDS[key].text}"):
                    for row in rows(
                        Files(name, arguments.keep or Path(scratch), arguments.optimum), key
                    ):
                        recorder.add(row)
    recorder.finish()


if __name__ == "__main__":
    main()
