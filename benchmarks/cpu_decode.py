"""Decoding in bf16 on a CPU, beside llama.cpp, torch and a plain read of the weights.

python benchmarks/cpu_decode.py --llama-cpp llama.cpp/build/bin
python benchmarks/cpu_decode.py smollm2-threads llama-1b-threads
"""

from __future__ import annotations

import argparse
import ctypes
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import contest
import decode
import llama_cpp
import torch
import workers
from checks import CheckFailed, require_generated, require_grafted
from decoders import in_every_layer
from language_models import Model, random_tokens
from results import Recorder, Row, Table, argument_parser, at_least
from timing import medians, seconds
from torch import Tensor

import opgraft
from opgraft.hosts.fx.internals import parallel_for_address
from opgraft.runtime.launchers import cpu


class Work(NamedTuple):
    """`speed_up` and `share` of the read rate are its targets."""

    model: str
    speed_up: float | None = None
    share: float | None = None
    batch: int = 1
    prompt: int = 32
    steps: int = 128


WORK = {
    "smollm2": Work("SmolLM2-135M", 1.05),
    "llama-1b": Work("Llama-3.2-1B", 1, 0.9, steps=24),
    "batch-4": Work("SmolLM2-135M", 1, batch=4),
    "cache-2000": Work("SmolLM2-135M", 1, prompt=2000),
}
SCALED = {
    "smollm2-threads": Work("SmolLM2-135M", steps=48),
    "llama-1b-threads": Work("Llama-3.2-1B", steps=12),
}
SHARES = {("Llama-3.2-1B", 16): 0.8}
"""The targets on many threads."""
ROWS = [*WORK, "compile", *SCALED]
THREADS, FLASH, PREFETCHES = 2, ("on", "off"), (0, 1, 2)
METHOD = (
    "Unmodified transformers models with seeded random bf16 weights. A token's time runs from the "
    "first token that a greedy `generate` streams to the last, so it includes sampling and the "
    "loading of the cache. Before timing, each token must be float64's best or nearly tie with it, "
    "and each timed call must make the same tokens. llama.cpp runs llama-batched-bench on a BF16 "
    "file of the same weights, with flash attention on and off, and the faster counts. A plain "
    "read sums the same weights on the same threads, with no prefetch and with two kinds, and the "
    "fastest counts. Times are medians of rounds in which all take turns. A row with no other peer "
    "gives the share of the read's rate, for a step that was planned for the most threads. "
    f"The row for torch.compile is decode.py's: {decode.METHOD}"
)
READ = """
#if defined(__AVX512F__)
#define OPGRAFT_LANES 16
#elif defined(__AVX2__)
#define OPGRAFT_LANES 8
#else
#define OPGRAFT_LANES 4
#endif
#include "call.h"
using namespace opgraft;

// Each thread reads an equal part of every weight, and waits for no other in between.
extern "C" __attribute__((visibility("default"))) void read_all(
    const char* const* weights, const int64_t* bytes, int64_t count, int64_t threads,
    int64_t prefetches, ParallelFor pool) {
  for_each_range(pool, threads, 1, [&](int64_t first, int64_t end) {
    Words sum = {};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t lines = bytes[i] / 64, last = lines * end / threads;
      for (int64_t line = lines * first / threads; line < last; ++line) {
        const char* address = weights[i] + line * 64;
        if (prefetches == 1) prefetch<kFirstLevel>(address, 4096);
        if (prefetches == 2) prefetch<kSecondLevel>(address, 8192);
        OPGRAFT_UNROLL for (size_t byte = 0; byte < 64; byte += sizeof sum) {
          Words words;
          std::memcpy(&words, address + byte, sizeof words);
          sum += words;
        }
      }
    }
    [[maybe_unused]] volatile Words kept = sum;
  });
}
"""


class Clock:
    """A streamer. It gets the prompt first."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Generator:
    patterns = ("linear", "decode_attention")

    def __init__(self, work: Work, tiny: bool, threads: int, file: Path | None = None) -> None:
        torch.set_num_threads(threads)
        self.work, self.model = work, Model(work.model, "cpu", tiny).build()
        self.ids = random_tokens(self.model, work.batch, work.prompt)
        self.mask = torch.ones_like(self.ids)
        if file:
            llama_cpp.write(self.model, file)
        opgraft.accelerate(self.model, strict=True)
        self.checked: dict[int, Tensor] = {}
        self._check(threads)
        grafted = in_every_layer(self.model, self.patterns)
        require_grafted(opgraft.reports()[-1], grafted)

    def _generate(self, clock: Clock | None = None) -> Tensor:
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), self.work.steps + 1)
        given = {"attention_mask": self.mask, "eos_token_id": 2, "pad_token_id": 0, **lengths}
        return self.model.generate(self.ids, do_sample=False, streamer=clock, **given)

    def _check(self, threads: int) -> None:
        """torch's own kernels take the prompt, and round by their number of threads."""
        ids = self._generate()
        if not any(map(ids.equal, self.checked.values())):
            self.require_generated(ids)
        self.checked[threads] = ids

    def require_generated(self, ids: Tensor) -> None:
        require_generated(self.model, ids, self.mask, banned=2)

    def ms(self, threads: int) -> float:
        torch.set_num_threads(threads)
        if threads not in self.checked:
            self._check(threads)
        if not self._generate(clock := Clock()).equal(self.checked[threads]):
            raise CheckFailed("a timed call made other tokens than the one that was checked")
        return (clock.times[-1] - clock.times[1]) / self.work.steps * 1e3

    def read_ms(self, threads: int, prefetches: int) -> float:
        torch.set_num_threads(threads)
        weights = self.weights()
        arrays = [
            (ctypes.c_int64 * len(weights))(*numbers)
            for numbers in (map(Tensor.data_ptr, weights), (w.nbytes for w in weights))
        ]
        numbers = map(ctypes.c_int64, (len(weights), threads, prefetches, parallel_for_address()))
        read = partial(cpu.load(READ).read_all, *arrays, *numbers)
        read()
        passes = max(self.work.steps // 4, 1)
        return seconds(lambda: [read() for _ in range(passes)], "cpu") / passes * 1e3

    def weights(self) -> list[Tensor]:
        """As much as one step reads."""
        return [*self.model.parameters()]

    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights())


def measured(
    remote: workers.Remote, threads: int, rounds: int, peers: dict[Any, Callable[[], float]]
) -> contest.Figures:
    """Each contender's fastest way."""
    timers = {("accelerate", None): partial(remote.call, "ms", threads), **peers}
    timers |= {("read", n): partial(remote.call, "read_ms", threads, n) for n in PREFETCHES}
    times, megabytes = medians(timers, rounds), remote.call("weight_bytes") / 1e6
    best = {name: min(ms for key, ms in times.items() if key[0] == name) for name, _ in times}
    return {name: {"ms": ms, "gb_s": megabytes / ms} for name, ms in best.items()}


def judge(work: Work, name: str, figures: contest.Figures) -> Row:
    ours, read = figures["accelerate"], figures["read"]
    share = read["ms"] / ours["ms"]
    rate = f"{ours['gb_s']:.1f} of {read['gb_s']:.1f} GB/s"
    row = Row(name, share, f"{ours['ms']:.3g} ms, {rate}", contenders=figures, share=share)
    if peer := figures.get("llama.cpp"):
        row.ratio = peer["ms"] / ours["ms"]
        row.note = f"{ours['ms']:.3g} ms against {peer['ms']:.3g}, {rate}"
        row.targets.append(at_least("speed-up", row.ratio, work.speed_up))
    if work.share:
        row.targets.append(at_least("of the read rate", share, work.share))
    return row


def beside_llama_cpp(work: Work, name: str, program: str, arguments: argparse.Namespace) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        sizes = THREADS, work.batch, work.prompt, work.steps
        peers = {
            ("llama.cpp", f): partial(llama_cpp.step_ms, program, file, *sizes, f) for f in FLASH
        }
        factory = partial(Generator, work, arguments.tiny, THREADS, file)
        with workers.built([factory], arguments.patience) as (remote,):
            return judge(work, name, measured(remote, THREADS, arguments.rounds, peers))


def on_each_count(
    work: Work, counts: Sequence[int], arguments: argparse.Namespace
) -> Iterator[Row]:
    factory = partial(Generator, work, arguments.tiny, max(counts))
    with workers.built([factory], arguments.patience) as (remote,):
        for threads in sorted(counts, reverse=True):
            figures = measured(remote, threads, arguments.rounds, {})
            name = f"{work.model} on {threads} of {max(counts)} threads, beside a read"
            yield judge(work._replace(share=SHARES.get((work.model, threads))), name, figures)


def on_two_threads(contender: Callable[[str], contest.Contender], backend: str) -> Any:
    torch.set_num_threads(THREADS)
    return contender(backend)


def main() -> None:
    parser = argument_parser(__doc__, device="cpu")
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--llama-cpp", type=Path, help=f"the folder of {llama_cpp.PROGRAM}")
    parser.add_argument("--threads", type=int, nargs="+", help="for the last two")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="try the script on small models")
    arguments = parser.parse_args()
    if unknown := {*arguments.rows} - {*ROWS}:
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    keys, most = arguments.rows or ROWS, torch.get_num_threads()
    program = llama_cpp.find(arguments.llama_cpp) if {*keys} & {*WORK} else ""

    table = Table("Decoding in bf16 on a CPU", "Speed-up over the row's peer", METHOD)
    recorder = Recorder("cpu_decode" + "-tiny" * arguments.tiny, table, arguments)
    for work in (WORK[key] for key in keys if key in WORK):
        name = f"{work.model}, batch {work.batch}, prompt {work.prompt}, beside llama.cpp"
        with recorder.attempt(name):
            recorder.add(beside_llama_cpp(work, name, program, arguments))
    counts = arguments.threads or [*{min(2**n, most) for n in range(most.bit_length() + 1)}]
    for work in (SCALED[key] for key in keys if key in SCALED):
        with recorder.attempt(f"{work.model} on each number of threads"):
            for row in on_each_count(work, counts, arguments):
                recorder.add(row)
    cases = []
    if "compile" in keys:
        cases = [case := decode.case("smollm2", "cpu", arguments.tiny)]
        case.name += ", torch.compile beside torch"
        case.contender = partial(on_two_threads, case.contender)
    contest.hold(cases, recorder, "cpu", arguments.patience)


if __name__ == "__main__":
    main()
