"""Mixtures of experts in bf16, with routing that varies from step to step.

python benchmarks/experts.py
python benchmarks/experts.py qwen3 --layers 48 --profile
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import contest
import cpu_decode
import decoders
import torch
import workers
from checks import CheckFailed, ModelInFloat64
from language_models import Model, random_tokens
from results import DEFAULT_POLICY_FLOOR, Recorder, Row, Table, argument_parser, at_least
from torch import Tensor


class Work(NamedTuple):
    """`target` is a speed-up, or for the block a share of the bandwidth."""

    model: str
    layers: int
    target: float
    batch: int = 1
    tokens: int = 1


WORK = {
    "qwen3": Work("Qwen3-30B-A3B", 12, 1.5),
    "gpt-oss": Work("gpt-oss-20b", 4, 1.7),
    "deepseek": Work("DeepSeek-V2-Lite", 4, 1.3),
    "qwen3-batch-4": Work("Qwen3-30B-A3B", 6, 1.2, batch=4),
    "qwen3-batch-16": Work("Qwen3-30B-A3B", 2, 1.2, batch=16),
    "block": Work("Qwen3-30B-A3B", 6, 0.7),
    "prompt": Work("Qwen3-30B-A3B", 6, DEFAULT_POLICY_FLOOR, tokens=512),
    "granite-prompt": Work("Granite-1B-A400M", 6, DEFAULT_POLICY_FLOOR, tokens=512),
}
GRANITE = cpu_decode.Work("Granite-1B-A400M", share=0.75, steps=32)
ROWS = {"cuda": [*WORK][:-1], "cpu": ["granite", "granite-prompt"]}
PEERS = ["max-autotune", "max-autotune batched_mm", "reduce-overhead"]
CACHE, INPUTS, CHECKED_ROWS, PASSES = 256, 32, 16, 4
METHOD = (
    "Unmodified transformers models with seeded random weights. Where a row names its layers, the "
    "vocabulary is cut in the same proportion, and each layer has experts. The experts "
    "implementation is grouped_mm unless a contender names batched_mm. A step is decode.py's, "
    f"with a cache of {CACHE}, and takes the next of {INPUTS} random inputs by one more small "
    "launch. Rounding swaps an expert for some tokens, so before timing the best quarter of "
    f"{CHECKED_ROWS} rows must be within twice eager's best quarter against float64. The block is "
    f"the norm, the router, the experts and the residual of each layer, {PASSES} times over; its "
    f"share counts the chosen experts alone, in `gpu_ms`. {contest.METHOD} On a CPU, a token's "
    "time and the plain read are cpu_decode.py's, over as many experts as a token chooses."
)


@contextlib.contextmanager
def in_a_loop(model: Any) -> Iterator[None]:
    """This implementation widens only the experts that it reads."""
    before = model.config._experts_implementation
    model.config._experts_implementation = "eager"
    try:
        yield
    finally:
        model.config._experts_implementation = before


def require_mostly_accurate(ours: Tensor, eager: Tensor, exact: Tensor) -> float:
    error, theirs = (
        ((rows.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).quantile(0.25).item()
        for rows in (ours, eager)
    )
    if not (error <= 2 * theirs and ours.isfinite().all()):
        raise CheckFailed(f"its best rows are off by {error:.2e}, and eager's by {theirs:.2e}")
    return error


class Routed(contest.Contender):
    """`backend` may be followed by an experts implementation."""

    def __init__(self, shape: Model, backend: str) -> None:
        backend, *implementation = backend.split()
        super().__init__(backend, shape.device)
        self.model = shape.build()
        self.model.config._experts_implementation = "grouped_mm"
        self.implementation = next(iter(implementation), "grouped_mm")

    def compile_and_check(
        self, step: Callable[..., Tensor], forward: Any, inputs: Tensor, patterns: Sequence[str]
    ) -> None:
        """`step(forward, x, wide)` gives a row for each row of x."""
        self.inputs, self.x = itertools.cycle(inputs), inputs[0].clone()
        torch._dynamo.mark_static_address(self.x)
        checked = inputs[: max(CHECKED_ROWS // len(self.x), 1)]

        def rows(function: Any, wide: bool = False) -> Tensor:
            results = [step(function, self.x.copy_(x), wide).cpu() for x in checked]
            return torch.cat(results).flatten(0, -2)

        with workers.using_device():
            with in_a_loop(self.model), ModelInFloat64():
                exact = rows(forward, wide=True)
            eager = rows(forward)
        self.model.config._experts_implementation = self.implementation
        compiled = torch.compile(forward, **contest.compile_arguments(self.backend, self.device))
        self.step = partial(step, compiled)
        self.warm_up(decoders.in_every_layer(self.model, patterns))
        self.facts["error"] = require_mostly_accurate(rows(compiled), eager, exact)

    def run(self) -> Tensor:
        return self.step(self.x.copy_(next(self.inputs)), False)


class Step(Routed):
    def __init__(self, shape: Model, work: Work, backend: str) -> None:
        super().__init__(shape, backend)
        model, length = self.model, max(CACHE, work.tokens)
        cache, self.calls = decoders.static_cache(model, length), 32 if work.tokens == 1 else 4
        (keyword,) = decoders.cache_argument(model, cache)
        model(random_tokens(model, work.batch, length), **{keyword: cache}, logits_to_keep=1)

        def rewind(own: Any) -> None:
            torch._foreach_sub_([layer.cumulative_length for layer in own.layers], work.tokens)

        def step(forward: Any, ids: Tensor, wide: bool) -> Tensor:
            own = decoders.widened(cache) if wide else cache
            logits = forward(ids, **{keyword: own}, logits_to_keep=1).logits
            rewind(own)
            return logits

        rewind(cache)
        patterns = ["routing", "routed_experts"] * (work.tokens == 1)
        patterns += ["decode_attention"] * (bool(patterns) and "DeepSeek" not in work.model)
        inputs = torch.stack([random_tokens(model, work.batch, work.tokens) for _ in range(INPUTS)])
        self.compile_and_check(step, model, inputs, patterns)


class Block(Routed):
    def __init__(self, shape: Model, backend: str) -> None:
        super().__init__(shape, backend)
        layers, config = [*self.model.model.layers] * PASSES, self.model.config

        def forward(x: Tensor) -> Tensor:
            for layer in layers:
                x = x + layer.mlp(layer.post_attention_layernorm(x))
            return x

        def step(function: Any, x: Tensor, wide: bool) -> Tensor:
            return function(x.double() if wide else x)

        inputs = torch.randn(INPUTS, 1, 1, config.hidden_size, device=shape.device).bfloat16()
        self.compile_and_check(step, forward, inputs, ["routing", "routed_experts"])
        stacks = layers[0].mlp.experts.parameters()
        chosen = sum(stack[: config.num_experts_per_tok].nbytes for stack in stacks)
        self.facts |= {"blocks": len(layers), "bytes_a_block": chosen}


class Generator(cpu_decode.Generator):
    patterns = (*cpu_decode.Generator.patterns, "routing", "routed_experts")

    def require_generated(self, ids: Tensor) -> None:
        with in_a_loop(self.model):
            super().require_generated(ids)

    def weights(self) -> list[Tensor]:
        chosen = self.model.config.num_experts_per_tok
        return [weight[:chosen] if weight.ndim == 3 else weight for weight in super().weights()]


def judge_step(work: Work, name: str, figures: contest.Figures) -> Row:
    row = contest.compared(name, figures)
    if len(figures) > 1:
        row.targets.append(at_least("speed-up", row.ratio, work.target))
    return row


def judge_block(work: Work, name: str, figures: contest.Figures) -> Row:
    ours = figures["opgraft"]
    seconds = ours["gpu_ms"] / 1e3 / ours["blocks"]
    share = ours["bytes_a_block"] / seconds / (decoders.nominal_bytes_a_second() or float("nan"))
    targets = [at_least("of the bandwidth", share, work.target)]
    return Row(name, share, f"{seconds * 1e6:.3g} us a block", targets, figures, share=share)


def case(key: str, arguments: Any) -> contest.Case:
    work, device = WORK[key], arguments.device
    shape = Model(work.model, device, arguments.tiny, arguments.layers or work.layers)
    name, peers = f"{work.model}, {shape.layers} layers", arguments.peers
    if key == "block":
        name, judge = f"{work.model}'s expert block, share of the bandwidth", judge_block
        contender, peers = partial(Block, shape), []
    else:
        name += f", batch {work.batch}" if work.tokens == 1 else f", prompt of {work.tokens}"
        contender, judge = partial(Step, shape, work), judge_step
        peers = (
            peers if work.tokens == 1 else ["reduce-overhead" if device == "cuda" else "inductor"]
        )
    backends = [*peers, "opgraft"]
    size, judge = shape.process_bytes(), partial(judge, work)
    # torch 2.11 times a grouped matmul of six rows on offsets that its own kernel refuses.
    return contest.Case(name, contender, backends, size, judge, may_fail=PEERS[:1])


def granite(name: str, arguments: Any) -> Row:
    factory = partial(Generator, GRANITE, arguments.tiny, cpu_decode.THREADS)
    with workers.built([factory], arguments.patience) as (remote,):
        figures = cpu_decode.measured(remote, cpu_decode.THREADS, contest.ROUNDS, {})
    return cpu_decode.judge(GRANITE, name, figures)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of granite, {', '.join(WORK)}")
    parser.add_argument("--layers", type=int, help="in place of each row's own")
    parser.add_argument("--peers", nargs="*", default=PEERS, help="Inductor's modes, for a step")
    parser.add_argument("--profile", action="store_true", help="list opgraft's GPU kernels")
    parser.add_argument("--tiny", action="store_true", help="try the script on small models")
    arguments = parser.parse_args()
    if unknown := {*arguments.rows} - {*WORK, "granite"}:
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    keys = arguments.rows or ROWS[arguments.device]

    table = Table("Mixtures of experts in bf16", "Speed-up over the row's peer", METHOD)
    recorder = Recorder("experts" + "-tiny" * arguments.tiny, table, arguments)
    if "granite" in keys:
        with recorder.attempt(name := f"{GRANITE.model} through accelerate, beside a read"):
            recorder.add(granite(name, arguments))
    cases = [case(key, arguments) for key in keys if key in WORK]
    contest.hold(cases, recorder, arguments.device, arguments.patience, arguments.profile)


if __name__ == "__main__":
    main()
