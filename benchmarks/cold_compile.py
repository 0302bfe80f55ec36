"""The first call of Llama-3.2-1B's decode step with empty caches, beside Inductor's max-autotune.

python benchmarks/cold_compile.py
"""

from __future__ import annotations

import os
from functools import partial

import workers
from decoders import Step
from language_models import Model
from results import Recorder, Row, Table, argument_parser, at_least
from torch._inductor.utils import fresh_cache

MODEL, CACHE, TARGET = "Llama-3.2-1B", 256, 2
METHOD = (
    "Each backend has a new process and empty cache folders for Inductor, Triton and opgraft. They "
    "compile one after the other, opgraft first, with Inductor's usual number of compile workers. "
    "Beside a compile there are only the other backends' idle processes. The time is that of the "
    "first call, once the model is built, and counts only if the step then passes the decode "
    "benchmark's check."
)


class ColdCompile:
    def __init__(self, shape: Model, backend: str) -> None:
        self.shape, self.backend = shape, backend

    def figures(self) -> dict[str, float]:
        with fresh_cache():
            os.environ["OPGRAFT_CACHE_DIR"] = f"{os.environ['TORCHINDUCTOR_CACHE_DIR']}/opgraft"
            step = Step(self.shape, 1, CACHE, 1, ["linear"], self.backend)
        return {"seconds": step.first_call_seconds, "error": step.facts["error"]}


def main() -> None:
    parser = argument_parser(__doc__)
    modes = ["max-autotune", "reduce-overhead", "inductor"]
    parser.add_argument("--peers", nargs="+", choices=modes, default=modes[:1])
    parser.add_argument("--tiny", action="store_true", help="try the script on a small model")
    arguments = parser.parse_args()

    table = Table(f"Cold compile of {MODEL}'s decode step", "Speed-up over Inductor", METHOD)
    recorder = Recorder("cold_compile" + "-tiny" * arguments.tiny, table, arguments)
    shape, patience = Model(MODEL, arguments.device, arguments.tiny), arguments.patience
    factories = [partial(ColdCompile, shape, name) for name in ("opgraft", *arguments.peers)]
    with workers.built(factories, patience) as (first, *others):
        ours = first.start("figures")
        for peer, remote in zip(arguments.peers, others, strict=True):
            with recorder.attempt(peer):
                figures = {"opgraft": ours.result(patience), peer: remote.call("figures", patience)}
                time, theirs = (one["seconds"] for one in figures.values())
                row = Row(peer, theirs / time, f"{time:.1f} s against {theirs:.1f}")
                row.contenders = figures
                if peer == "max-autotune":
                    row.targets.append(at_least("speed-up", row.ratio, TARGET))
                recorder.add(row)
    recorder.finish()


if __name__ == "__main__":
    main()
