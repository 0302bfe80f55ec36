"""Whole calls of `generate` on an accelerated model, beside `generate` with a static cache.

python benchmarks/generate.py
python benchmarks/generate.py llama-1b start-up
python benchmarks/generate.py --device cpu
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import workers
from checks import CheckFailed, require_cuda_graphs, require_generated, require_grafted
from decoders import cache_argument, in_every_layer, static_cache
from language_models import Model, random_tokens
from results import Recorder, Row, Table, argument_parser, at_least, at_most
from timing import medians, seconds
from torch import Tensor
from transformers import CompileConfig

import opgraft


class Work(NamedTuple):
    """`speed_up` and `token_ms` are its targets."""

    model: str
    batch: int = 1
    speed_up: float | None = None
    token_ms: float | None = None
    ways: tuple[str, ...] = ("greedy",)


class Streamer:
    """It reads each token on the host, as one that prints them would."""

    def put(self, tokens: Tensor) -> None:
        self.last = tokens.tolist()

    def end(self) -> None:
        pass


SAMPLING = dict(do_sample=True, temperature=0.8, top_k=50, top_p=0.9, repetition_penalty=1.1)
WAYS: dict[str, dict[str, Any]] = {
    "greedy": {"do_sample": False},
    "top-k, top-p and a penalty": SAMPLING,
    "a streamer": {"do_sample": False, "streamer": Streamer()},
    "top-p alone": {"do_sample": True, "top_k": 0, "top_p": 0.9},
}
NEAR_GREEDY = dict.fromkeys(["top-k, top-p and a penalty", "a streamer"], 1.12)
WORK = {
    "llama-1b": Work("Llama-3.2-1B", 1, 2.3, 1.05, tuple(WAYS)),
    "llama-1b-batch-8": Work("Llama-3.2-1B", 8, 2),
    "qwen2.5": Work("Qwen2.5-1.5B", 1, 2.3),
    "qwen2.5-batch-8": Work("Qwen2.5-1.5B", 8, 2),
    "smollm2": Work("SmolLM2-135M", ways=tuple(WAYS)[:3]),
}
ROWS = {"cuda": [*WORK][:-1], "cpu": ["smollm2"]}
STARTED = {"cuda": ("Qwen2.5-1.5B", 8.0), "cpu": ("SmolLM2-135M", 15.0)}
"""The model whose start-up is timed, and the most seconds for a second process."""
PROMPT_TOKENS, LONGER_PROMPT, NEW_TOKENS, PEER_CACHE, ROUNDS = 32, 700, 128, 256, 7
METHOD = (
    "Unmodified transformers models with seeded random bf16 weights. A time is the host's, for a "
    f"whole call that makes {NEW_TOKENS} tokens after a prompt of {PROMPT_TOKENS}. A batch's rows "
    "are left-padded by 0, 3, 6 and so on. `token_ms` leaves out the time of a call that makes "
    f"one token. The peer is `generate` on one reused static cache of {PEER_CACHE}, which compiles "
    "its step with Inductor, under `reduce-overhead` on a GPU. Before timing, each greedy token "
    "must be float64's best or nearly tie with it, and for `accelerate` a prompt of "
    f"{LONGER_PROMPT} must compile nothing. {workers.METHOD} Times are medians of {ROUNDS} rounds "
    "in which the backends take turns. Start-up is the first call of a new process, with "
    "`accelerate` and its imports, once with empty caches and once with those that it left. Its "
    "peer has backend=opgraft in the compile config. Each has the machine to itself."
)


class Generator:
    """`backend` is `accelerate`, or one of torch.compile's."""

    def __init__(self, shape: Model, batch: int, backend: str, caches: Path | None = None) -> None:
        if caches:
            workers.keep_caches_in(caches / backend)
            # As users have it. Inductor and Triton then choose.
            os.environ["TRITON_HOME"] = os.environ.pop("TRITON_CACHE_DIR")
        self.model, self.backend, self.device = shape.build(), backend, shape.device
        self.ids, self.cache = random_tokens(self.model, batch, PROMPT_TOKENS), None
        places = torch.arange(PROMPT_TOKENS, device=self.device)
        self.mask = (places >= 3 * torch.arange(batch, device=self.device)[:, None]).long()
        self.options: dict[str, Any] = {"eos_token_id": 2, "pad_token_id": 0}
        self.first_call_seconds = seconds(self._start, self.device)
        if not caches:
            self._check()

    def _start(self) -> None:
        if self.backend == "accelerate":
            opgraft.accelerate(self.model, strict=True)
        else:
            self.cache = static_cache(self.model, PEER_CACHE)
            mode = "reduce-overhead" if self.device == "cuda" else None
            config = CompileConfig(backend=self.backend, mode=mode, fullgraph=True)
            config._compile_all_devices = True
            self.options |= {"compile_config": config, **cache_argument(self.model, self.cache)}
        self._generate("greedy", NEW_TOKENS)

    def _generate(self, way: str, count: int) -> Tensor:
        if self.cache is not None:
            self.cache.reset()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        arguments = {"attention_mask": self.mask, **lengths, **self.options, **WAYS[way]}
        return self.model.generate(self.ids, **arguments)

    def _check(self) -> None:
        ids = self._generate("greedy", NEW_TOKENS)
        require_generated(self.model, ids, self.mask, banned=self.options["eos_token_id"])
        require_cuda_graphs()
        if self.backend == "accelerate":
            longer = random_tokens(self.model, len(ids), LONGER_PROMPT)
            self.model.generate(longer, max_new_tokens=8, **self.options, **SAMPLING)
            if len(reports := opgraft.reports()) != 1:
                raise CheckFailed(f"the step was compiled {len(reports)} times")
            require_grafted(reports[0], in_every_layer(self.model, ["linear", "decode_attention"]))

    def ms(self, way: str, count: int) -> float:
        return seconds(partial(self._generate, way, count), self.device) * 1e3

    def start_up(self) -> float:
        return self.first_call_seconds


def rows_of(work: Work, team: dict[str, workers.Remote]) -> Iterator[Row]:
    timers = {
        (backend, way, count): partial(remote.call, "ms", way, count)
        for backend, remote in team.items()
        for way in work.ways
        for count in (NEW_TOKENS, 1)
    }
    times = medians(timers, ROUNDS)
    for way in work.ways:
        figures = {}
        for backend in team:
            whole, prompt = (times[backend, way, count] for count in (NEW_TOKENS, 1))
            figures[backend] = {"ms": whole, "token_ms": (whole - prompt) / (NEW_TOKENS - 1)}
        ours, peer = figures["accelerate"], figures["inductor"]
        note = f"{ours['ms']:.0f} ms against {peer['ms']:.0f}, {ours['token_ms']:.3f} a token"
        name = f"{work.model}, batch {work.batch}, {way}"
        row = Row(name, peer["ms"] / ours["ms"], note, contenders=figures)
        if way == "greedy" and work.speed_up:
            row.targets.append(at_least("speed-up", row.ratio, work.speed_up))
        if way == "greedy" and work.token_ms:
            row.targets.append(at_most("ms a token", ours["token_ms"], work.token_ms))
        if way in NEAR_GREEDY and work.speed_up:
            share = ours["ms"] / times["accelerate", "greedy", NEW_TOKENS]
            row.targets.append(at_most("of greedy's time", share, NEAR_GREEDY[way]))
        yield row


def start_up(arguments: argparse.Namespace, name: str) -> Row:
    model, most_seconds = STARTED[arguments.device]
    shape, figures = Model(model, arguments.device, arguments.tiny), {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for backend, key in [("accelerate", "cold"), ("accelerate", "warm"), ("opgraft", "cold")]:
            factory = partial(Generator, shape, 1, backend, Path(folder))
            with workers.built([factory], arguments.patience) as (remote,):
                figures.setdefault(backend, {})[f"{key}_seconds"] = remote.call("start_up")
    (cold, warm), (peer,) = (figures[backend].values() for backend in ("accelerate", "opgraft"))
    targets = [
        at_most("of the peer's time", cold / peer, round(2 / 3, 3)),
        at_most("seconds in a second process", warm, most_seconds),
    ]
    note = f"{cold:.1f} s against {peer:.1f}, then {warm:.1f}"
    return Row(name, peer / cold, note, targets, figures)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(WORK)}, start-up")
    parser.add_argument("--tiny", action="store_true", help="try the script on small models")
    arguments = parser.parse_args()
    device, keys = arguments.device, arguments.rows or [*ROWS[arguments.device], "start-up"]
    if unknown := set(keys) - {*WORK, "start-up"}:
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")

    table = Table("generate in bf16, whole calls", "Speed-up over a compiled static cache", METHOD)
    recorder = Recorder("generate" + "-tiny" * arguments.tiny, table, arguments)
    works, backends = [WORK[key] for key in keys if key in WORK], ("inductor", "accelerate")
    factories = [
        partial(Generator, Model(work.model, device, arguments.tiny), work.batch, backend)
        for work in works
        for backend in backends
    ]
    with workers.built(factories, arguments.patience, None, 4 * (device == "cuda")) as remotes:
        unclaimed = iter(remotes)
        for work in works:
            team = {backend: next(unclaimed) for backend in backends}
            with recorder.attempt(f"{work.model}, batch {work.batch}, greedy"):
                for row in rows_of(work, team):
                    recorder.add(row)
    if "start-up" in keys:
        with recorder.attempt(name := f"{STARTED[device][0]}, first call"):
            recorder.add(start_up(arguments, name))
    recorder.finish()


if __name__ == "__main__":
    main()
