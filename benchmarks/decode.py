"""Decoding with bf16 language models, under opgraft's default policy and under its peers.

python benchmarks/decode.py
python benchmarks/decode.py llama-1b llama-8b --peers reduce-overhead --profile
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import contest
import decoders
from language_models import Model
from results import DEFAULT_POLICY_FLOOR, Recorder, Row, Table, argument_parser, at_least, at_most


class Work(NamedTuple):
    """`speed_up`, `bandwidth` and `ms`, which is an H100's, are its targets."""

    model: str
    speed_up: float | None = None
    batch: int = 1
    cache: int = 256
    bandwidth: float | None = None
    cold: bool = False
    tokens: int = 1
    ms: float | None = None


STEPS = {
    "llama-1b": Work("Llama-3.2-1B", 1.5, cold=True),
    "llama-1b-batch-4": Work("Llama-3.2-1B", 1.25, batch=4),
    "llama-1b-cache-4096": Work("Llama-3.2-1B", 1.25, cache=4096),
    "llama-8b": Work("Llama-3.1-8B", 1.15, bandwidth=0.8),
    "qwen3": Work("Qwen3-1.7B", 1.15),
    "gemma3": Work("Gemma-3-1B", 1.15),
    "qwen3-0.6b": Work("Qwen3-0.6B", cache=512, ms=0.68),
    "pythia": Work("Pythia-1.4B", cache=512, ms=1.02),
    "gemma2": Work("Gemma-2-2B", cache=512, ms=2.0),
    "llama-1b-cache-512": Work("Llama-3.2-1B", cache=512, ms=0.9),
    "llama-1b-5-tokens": Work("Llama-3.2-1B", cache=512, tokens=5, ms=1.08),
    "llama-1b-batch-32": Work("Llama-3.2-1B", batch=32, cache=512, ms=1.3),
    "gpt2": Work("GPT-2 XL", 1.4, cache=512),
    "whisper": Work("Whisper large-v3's decoder", 1.4, cache=448),
    "smollm2": Work("SmolLM2-135M", 2.8),
}
ROWS = {"cuda": [name for name in STEPS if name != "smollm2"], "cpu": ["smollm2"]}
PEERS = {"cuda": ["reduce-overhead", "max-autotune"], "cpu": ["inductor", "eager"]}
"""The first is Inductor in the mode that opgraft runs in."""
PATTERNS = ("linear", "decode_attention")
MOST_MEMORY, MOST_COMPILE_TIME = 1.02, 0.5
METHOD = (
    "Unmodified transformers models with seeded random weights and a static cache, which holds a "
    "random prompt. A step is always timed at the cache's last position, so it attends to all of "
    "it: one small launch after each step moves the position back, and is timed and counted with "
    "it. Sliding-window layers get plain cache layers, which keep their position on the device. "
    "Before timing, the logits and the keys and values written must be within twice eager's "
    "relative L2 error against float64. Bandwidth counts the linear weights and the cache. "
    f"{contest.METHOD} "
    "Only the first row's backends compile one after the other, with empty caches and an idle "
    "machine: its first calls are cold compiles, and its autotuning is undisturbed."
)


def judge_step(work: Work, device: str, name: str, figures: contest.Figures) -> Row:
    row, ours, peers = contest.compared(name, figures), figures["opgraft"], PEERS[device]
    row.facts = {"batch": work.batch, "cache": work.cache, "position": work.cache - 1}
    if work.speed_up and all(peer in figures for peer in peers):
        row.targets.append(at_least("speed-up", row.ratio, work.speed_up))
    if work.ms and device == "cuda":
        row.targets.append(at_most("ms", ours["ms"], work.ms))
    if peers[0] in figures:
        same_mode = figures[peers[0]]["ms"] / ours["ms"]
        row.targets.append(at_least("default policy", same_mode, DEFAULT_POLICY_FLOOR))
    if work.cold and (tuned := figures.get("max-autotune")):
        share = ours["first_call_seconds"] / tuned["first_call_seconds"]
        row.targets.append(at_most("cold compile", share, MOST_COMPILE_TIME))
    if device == "cuda" and (measured := [peer for peer in peers if peer in figures]):
        least = min(figures[peer]["peak_bytes"] for peer in measured)
        row.targets.append(at_most("peak memory", ours["peak_bytes"] / least, MOST_MEMORY))
    if device == "cuda" and (nominal := decoders.nominal_bytes_a_second()):
        for one in figures.values():
            one["bandwidth_share"] = one["bytes_read"] / (one["ms"] / 1e3) / nominal
        row.share = ours["bandwidth_share"]
        if work.bandwidth:
            row.targets.append(at_least("bandwidth", ours["bandwidth_share"], work.bandwidth))
    return row


def case(
    key: str,
    device: str,
    tiny: bool,
    patterns: Sequence[str] = PATTERNS,
    peers: Sequence[str] | None = None,
) -> contest.Case:
    work = STEPS[key]
    shape = Model(work.model, device, tiny)
    size = shape.process_bytes()
    name = f"{work.model}, batch {work.batch}, cache {work.cache}"
    name += f", {work.tokens} tokens" * (work.tokens > 1)
    contender = partial(decoders.Step, shape, work.batch, work.cache, work.tokens, patterns)
    judge = partial(judge_step, work, device)
    backends = [*(PEERS[device] if peers is None else peers), "opgraft"]
    return contest.Case(name, contender, backends, size, judge, cold=work.cold)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(STEPS)}")
    parser.add_argument("--peers", nargs="*", choices=[*PEERS["cuda"], *PEERS["cpu"]])
    parser.add_argument(
        "--expect",
        nargs="*",
        default=PATTERNS,
        help="the patterns that must be grafted in every layer",
    )
    parser.add_argument("--profile", action="store_true", help="list opgraft's GPU kernels")
    parser.add_argument("--tiny", action="store_true", help="try the script on small models")
    arguments = parser.parse_args()
    device = arguments.device
    if unknown := set(arguments.rows) - {*STEPS}:
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")

    peer = "Inductor's faster mode" if device == "cuda" else "the faster of eager and Inductor"
    table = Table("Decoding in bf16, time for a token", f"Speed-up over {peer}", METHOD)
    recorder = Recorder("decode" + "-tiny" * arguments.tiny, table, arguments)
    given = device, arguments.tiny, arguments.expect, arguments.peers
    cases = [case(key, *given) for key in arguments.rows or ROWS[device]]
    contest.hold(cases, recorder, device, arguments.patience, arguments.profile)


if __name__ == "__main__":
    main()
