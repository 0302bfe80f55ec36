"""Decoding with quantised weights through `accelerate`, beside Inductor or llama.cpp.

python benchmarks/quantised.py
python benchmarks/quantised.py int4 int8 --share 4
python benchmarks/quantised.py --device cpu --llama-cpp llama.cpp/build/bin
"""

from __future__ import annotations

import argparse
import gc
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import torch
import workers
from checks import require_grafted, require_near_eager
from cpu_decode import FLASH, THREADS, Clock
from decoders import cache_argument, nominal_bytes_a_second, static_cache
from language_models import Model, random_tokens
from quantised_models import Quantised, stored_bytes
from results import Recorder, Row, Table, argument_parser, at_least, at_most
from timing import medians, seconds, seconds_between_events
from torch import Tensor
from torch._inductor import list_mode_options

import opgraft


class Work(NamedTuple):
    """`ms` and `speed_up` are its targets."""

    format: str
    ms: float | None = None
    speed_up: float | None = None
    batch: int = 1


WORK = {
    "int4": Work("int4", 2.1, 1.6),
    "int8": Work("int8", 3.05, 1.45),
    "fp8": Work("fp8", 3.05, 1.3),
    "nf4": Work("nf4", 2.6),
    "w4a16": Work("w4a16", 2.1),
    "int4-batch-4": Work("int4", None, 1.3, 4),
    "int4-batch-16": Work("int4", None, 1.3, 16),
}
PROMPTS = {"int4-prompt": "int4", "int8-prompt": "int8"}
ON_CPU = {"int8": ("Q8_0", 1), "int4": ("Q4_0", 0.9), "w4a16": ("Q4_0", 0.9)}
MODELS = {"cuda": "Llama-3.1-8B", "cpu": "Llama-3.2-1B"}
MODES = ("default", "max-autotune-no-cudagraphs")
PROMPT, LONG_PROMPT, CACHE, END, ROUNDS = 32, 512, 256, 2, 7
STEPS = {"cuda": 128, "cpu": 48}
METHOD = (
    "transformers models with seeded random weights, whose layers are copies of one. Every linear "
    "layer is quantised, the head too: int4 in groups of 128, int8 and fp8 by torchao, NF4 by "
    "bitsandbytes, W4A16 by compressed-tensors. A token's time runs from the second token that a "
    f"greedy `generate` streams to the last, after a prompt of {PROMPT}. Before timing, each token "
    "must be the best of one forward over the whole text, or within half a deviation of it. On a "
    "GPU the peer is the faster of Inductor's default mode and `max-autotune`, as replays of a "
    f"CUDA graph around its forward on a static cache of {CACHE}, with no sampling. For an int8 "
    "prompt its `pattern_matcher` is off, which makes it faster. A row that "
    "names a share has that much of the layers and of the vocabulary, on both sides. Peak memory "
    "is the most that torch had allocated from the first call on, over the weights and the cache. "
    "On a CPU the peer is llama-batched-bench on the same shape, with flash attention on and off, "
    f"on {THREADS} threads. {workers.METHOD} Times are medians of {ROUNDS} rounds in which all "
    "take turns. A row with no peer gives the share of the GPU's nominal bandwidth."
)


class Accelerated:
    def __init__(self, quantised: Quantised, batch: int, prompt: int = PROMPT) -> None:
        with workers.using_device():
            self._prepare(quantised, batch, prompt)

    def _prepare(self, quantised: Quantised, batch: int, prompt: int) -> None:
        self.device, self.model = quantised.shape.device, quantised.build()
        self.ids = random_tokens(self.model, batch, prompt)
        self.steps = STEPS[self.device] if prompt == PROMPT else 0
        self.facts = {
            "weight_bytes": stored_bytes(self.model.model.layers) + stored_bytes(self.model.lm_head)
        }
        if self.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        else:
            torch.set_num_threads(THREADS)
        opgraft.accelerate(self.model, strict=True)
        self.facts["first_call_seconds"] = seconds(self._generate, self.device)
        if self.device == "cuda":
            config = self.model.config
            heads = 2 * config.num_hidden_layers * config.num_key_value_heads
            least = stored_bytes(self.model) + 2 * batch * CACHE * heads * config.head_dim
            self.facts["peak_share"] = torch.cuda.max_memory_allocated() / least
        if self.steps:
            require_near_eager(self.model, self._generate()[:2], prompt, END)
            require_grafted(opgraft.reports()[-1], {"linear": 7 * len(self.model.model.layers) + 1})
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def _generate(self, clock: Clock | None = None) -> Tensor:
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), self.steps + 1)
        given = {
            "attention_mask": torch.ones_like(self.ids),
            "eos_token_id": END,
            "pad_token_id": 0,
        }
        return self.model.generate(self.ids, do_sample=False, streamer=clock, **lengths, **given)

    def ms(self) -> float:
        whole = seconds(partial(self._generate, clock := Clock()), self.device)
        return (
            (clock.times[-1] - clock.times[2]) / (self.steps - 1) if self.steps else whole
        ) * 1e3

    def described(self) -> dict[str, float]:
        return self.facts


class Replayed:
    """A compiled forward on `tokens` new ones, inside a CUDA graph."""

    def __init__(self, quantised: Quantised, batch: int, tokens: int, how: dict[str, Any]) -> None:
        with workers.using_device():
            model = quantised.build()
            cache, ids = (
                static_cache(model, max(CACHE, tokens)),
                random_tokens(model, batch, tokens),
            )
            given = {**cache_argument(model, cache), "logits_to_keep": 1}
            model(random_tokens(model, batch, PROMPT + STEPS["cuda"] // 2), **given)
            torch.cuda.empty_cache()
        lengths = [layer.cumulative_length for layer in cache.layers]
        starts = [length * (tokens == 1) for length in lengths]
        forward = torch.compile(model, fullgraph=True, **how)

        def step() -> None:
            torch._foreach_copy_(lengths, starts)
            forward(ids, **given)

        self.kept, self.graph, self.calls = step, torch.cuda.CUDAGraph(), 16 if tokens == 1 else 2
        for _ in range(2):
            step()
        with torch.cuda.graph(self.graph):
            step()
        torch.cuda.empty_cache()

    def ms(self) -> float:
        self.graph.replay()
        return (
            seconds_between_events(lambda: [self.graph.replay() for _ in range(self.calls)])
            / self.calls
            * 1e3
        )

    def described(self) -> dict[str, float]:
        return {}


class Case(NamedTuple):
    name: str
    factories: dict[str, Callable[[], Any]]
    judge: Callable[[str, dict[str, dict[str, Any]]], Iterator[Row]]


def alone(work: Work, name: str, figures: dict[str, dict[str, Any]]) -> Iterator[Row]:
    ours = figures["accelerate"]
    share = ours["weight_bytes"] / ours["ms"] * 1e3 / (nominal_bytes_a_second() or float("nan"))
    targets = [at_most("ms", ours["ms"], work.ms), at_most("peak memory", ours["peak_share"], 1.05)]
    yield Row(name, share, f"{ours['ms']:.3f} ms a token", targets, figures, share=share)


def beside(least: float, name: str, figures: dict[str, dict[str, Any]]) -> Iterator[Row]:
    own = [backend for backend in ("accelerate", "opgraft") if backend in figures]
    peer = min(figure["ms"] for backend, figure in figures.items() if backend not in own)
    for backend in own:
        way = ", with our backend" if backend == "opgraft" else ", under accelerate"
        ms, label = figures[backend]["ms"], name + way * (len(own) > 1)
        targets = [at_least("speed-up", peer / ms, least)]
        yield Row(label, peer / ms, f"{ms:.3g} ms against {peer:.3g}", targets, figures)


def gpu_cases(keys: list[str], arguments: argparse.Namespace) -> Iterator[Case]:
    shape = Model(MODELS["cuda"], "cuda", arguments.tiny)
    part = f", 1/{arguments.share} of it" * (arguments.share > 1)
    for key in keys:
        work, tokens = (
            (Work(PROMPTS[key], None, 0.97), LONG_PROMPT) if key in PROMPTS else (WORK[key], 1)
        )
        size = f"prompt {tokens}" if tokens > 1 else f"batch {work.batch}"
        name = f"{shape.name}, {work.format}, {size}"
        if work.ms and arguments.rows != "peers":
            whole = partial(Accelerated, Quantised(shape, work.format), work.batch)
            yield Case(name, {"accelerate": whole}, partial(alone, work))
        if work.speed_up and arguments.rows != "alone":
            given = Quantised(shape, work.format, arguments.share), work.batch
            # Its patterns would give an int8 prompt to a kernel that takes seconds over it.
            patterns = {"pattern_matcher": key != "int8-prompt"}
            factories = {
                mode: partial(
                    Replayed, *given, tokens, {"options": list_mode_options(mode) | patterns}
                )
                for mode in MODES
            }
            factories["accelerate"] = partial(Accelerated, *given, max(tokens, PROMPT))
            if tokens > 1:
                how = {"backend": "opgraft", "options": {"strict": True}}
                factories["opgraft"] = partial(Replayed, *given, tokens, how)
            yield Case(f"{name}{part}, beside Inductor", factories, partial(beside, work.speed_up))


def measure(case: Case, team: dict[str, workers.Remote], peers: Any, recorder: Recorder) -> None:
    with recorder.attempt(case.name):
        timers = {backend: partial(remote.call, "ms") for backend, remote in team.items()}
        figures = {backend: {"ms": ms} for backend, ms in medians(timers | peers, ROUNDS).items()}
        for backend, remote in team.items():
            figures[backend] |= remote.call("described")
        for row in case.judge(case.name, figures):
            recorder.add(row)
            print(f"{row.name}: {row.ratio:.2f}, {row.note}", *row.targets, sep=" | ", flush=True)


def on_gpu(keys: list[str], arguments: argparse.Namespace, recorder: Recorder) -> None:
    pending = [*gpu_cases(keys, arguments)]
    recorder.reserve([case.name for case in pending])
    while pending:
        wave = [pending.pop(0)]
        while (
            pending
            and sum(len(case.factories) for case in (*wave, pending[0])) <= arguments.workers
        ):
            wave.append(pending.pop(0))
        factories = [factory for case in wave for factory in case.factories.values()]
        with workers.built(factories, arguments.patience, None, 1) as remotes:
            unclaimed = iter(remotes)
            for case in wave:
                measure(
                    case, {backend: next(unclaimed) for backend in case.factories}, {}, recorder
                )


def on_cpu(keys: list[str], arguments: argparse.Namespace, recorder: Recorder) -> None:
    shape, program = (
        Model(MODELS["cpu"], "cpu", arguments.tiny),
        llama_cpp.find(arguments.llama_cpp),
    )
    with tempfile.TemporaryDirectory() as folder:
        for key in keys:
            (kind, least), ours = ON_CPU[key], partial(Accelerated, Quantised(shape, key), 1)
            if not (file := Path(folder, f"{kind}.gguf")).exists():
                llama_cpp.write(shape.build().requires_grad_(False), file, kind)
            step = partial(llama_cpp.step_ms, program, file, THREADS, 1, PROMPT, STEPS["cpu"])
            peers = {f"llama.cpp, flash attention {flash}": partial(step, flash) for flash in FLASH}
            case = Case(
                f"{shape.name}, {key}, beside llama.cpp's {kind}", {}, partial(beside, least)
            )
            with workers.built([ours], arguments.patience) as (remote,):
                measure(case, {"accelerate": remote}, peers, recorder)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("keys", nargs="*", help=f"any of {', '.join([*WORK, *PROMPTS])}")
    parser.add_argument("--rows", choices=["alone", "peers"], help="only these, on a GPU")
    parser.add_argument("--share", type=int, default=1, help="divides a model that has a peer")
    parser.add_argument("--workers", type=int, default=5, help="models on the GPU at once")
    parser.add_argument("--llama-cpp", type=Path, help=f"the folder of {llama_cpp.PROGRAM}")
    parser.add_argument("--tiny", action="store_true", help="try the script on small models")
    arguments = parser.parse_args()
    known, run = ([*WORK, *PROMPTS], on_gpu) if arguments.device == "cuda" else ([*ON_CPU], on_cpu)
    if unknown := {*arguments.keys} - {*known}:
        parser.error(f"unknown on this device: {', '.join(sorted(unknown))}")
    table = Table("Decoding with quantised weights", "Speed-up, or share of the bandwidth", METHOD)
    recorder = Recorder("quantised" + "-tiny" * arguments.tiny, table, arguments)
    run(arguments.keys or known, arguments, recorder)
    recorder.finish()


if __name__ == "__main__":
    main()
