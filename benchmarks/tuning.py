"""How far the untuned choice is from the tuned one, over the shapes of the other benchmarks.

python benchmarks/tuning.py --budget 40
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import bandwidth
import linear
import pointwise_conv
import router
import torch
from sites import sizes, streamed
from timing import DEFAULT_DEVICE, DTYPES, describe_machine
from torch import Tensor

import opgraft

Calls = tuple[Callable[..., Any], list[list[Tensor]]]
"""A function, and the arguments of each of its calls."""

CALLS = 8
MOST_WEIGHTS = 64
"""The most that the tuner cycles through."""
CONVOLUTIONS = ["32x64x256x56", "32x256x64x56", "32x128x512x28", "32x1024x256x14"]
CONVOLUTIONS += ["32x512x2048x7", "1x64x256x56", "1x2048x512x7", "32x24x144x56"]
SIZES = {
    "cuda": {
        "linear": (linear.SHAPES, [1, 2, 4, 16]),
        "router": (router.SHAPES, [1, 4, 16, 256, 4096, 16384]),
        "pointwise_conv": (CONVOLUTIONS, ["fp16"]),
        "rms_norm": (["1x2048", "16x4096", "512x2048", "4096x4096", "32768x128"], ["bf16"]),
        "rope": (["full", "partial", "complex"], [1, 512, 8192]),
        "gated_mlp": (["8192x2048"], [1, 2, 4, 16]),
    },
    "cpu": {
        "linear": (["576x576", "2048x2048", "8192x2048"], [1, 4, 16]),
        "router": (router.SHAPES[:1], [1, 16, 256]),
        "pointwise_conv": (["1x64x256x56", "1x1024x256x14"], ["fp32"]),
        "rms_norm": (["1x2048", "512x2048", "4096x4096"], ["bf16"]),
        "rope": (["full", "partial", "complex"], [512]),
        "gated_mlp": (["1536x576"], [1, 4, 16]),
    },
}


def bf16(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).fill_(0.1)


def linear_calls(shape: str, tokens: int) -> Calls:
    outputs, inputs = sizes(shape)
    copies = streamed(2 * outputs * inputs, MOST_WEIGHTS)
    calls = [[bf16(tokens, inputs), bf16(outputs, inputs)] for _ in copies]
    return torch.nn.functional.linear, calls


def gated_mlp_calls(shape: str, tokens: int) -> Calls:
    def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.silu(x @ gate.T) * (x @ up.T)

    outputs, inputs = sizes(shape)
    copies = streamed(4 * outputs * inputs, MOST_WEIGHTS)
    return gated, [[bf16(rows, inputs) for rows in (tokens, outputs, outputs)] for _ in copies]


def router_calls(shape: str, tokens: int) -> Calls:
    experts, width = sizes(shape)
    return router.router, [[bf16(tokens, width), torch.ones(experts, width)] for _ in range(CALLS)]


def pointwise_conv_calls(shape: str, dtype: str) -> Calls:
    def ones(*shape: int) -> Tensor:
        values = torch.ones(shape, dtype=DTYPES[dtype])
        return values.contiguous(memory_format=torch.channels_last) if shape[1:] else values

    batch, inputs, outputs, side = sizes(shape)
    shapes = [(batch, inputs, side, side), (batch, outputs, side, side), (outputs, inputs, 1, 1)]
    shapes += [(outputs,)] * 4
    return pointwise_conv.block, [[ones(*shape) for shape in shapes] for _ in range(CALLS)]


def rms_norm_calls(shape: str, _: str) -> Calls:
    tokens, width = sizes(shape)
    calls = [[bf16(tokens, width), bf16(tokens, width), bf16(width)] for _ in range(CALLS)]
    return bandwidth.one_norm, calls


def rope_calls(kind: str, tokens: int) -> Calls:
    def arguments() -> list[Tensor]:
        rotated = [bf16(tokens, heads, bandwidth.HEAD_DIM) for heads in bandwidth.HEADS]
        if kind == "complex":
            return [*rotated, torch.ones(tokens, 1, bandwidth.HEAD_DIM // 2, dtype=torch.complex64)]
        width = bandwidth.HEAD_DIM if kind == "full" else bandwidth.PARTIAL_DIM
        return [*rotated, bf16(tokens, 1, width), bf16(tokens, 1, width)]

    function = bandwidth.as_complex if kind == "complex" else bandwidth.halves
    return function, [arguments() for _ in range(CALLS)]


MAKERS = {
    "linear": linear_calls,
    "router": router_calls,
    "pointwise_conv": pointwise_conv_calls,
    "rms_norm": rms_norm_calls,
    "rope": rope_calls,
    "gated_mlp": gated_mlp_calls,
}


def cases(device: str, patterns: list[str]) -> Iterator[tuple[str, str, Callable[[], Calls]]]:
    for pattern in patterns:
        for shape, variant in itertools.product(*SIZES[device][pattern]):
            yield pattern, f"{shape}, {variant}", partial(MAKERS[pattern], shape, variant)


def tuned(calls: Calls, output: Path, budget: float) -> Any:
    """The tuner makes up its own values, and checks each candidate on them."""
    function, arguments = calls

    def model(arguments: list[list[Tensor]]) -> list[Any]:
        return [function(*one_call) for one_call in arguments]

    report = opgraft.tune(model, arguments, output=output, budget=budget, policy="always")
    assert not any("wrong" in note for note in report.notes), report
    return report.sites[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    parser.add_argument("--budget", type=float, default=40, help="seconds for each shape")
    parser.add_argument("--patterns", nargs="+", default=[*MAKERS], choices=MAKERS)
    arguments = parser.parse_args()

    print(describe_machine(arguments.device))
    print(f"{'':36} {'original':>9} {'untuned':>9} {'tuned, us':>9} {'ratio':>6} {'timed':>5}")
    ratios = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for pattern, label, make_calls in cases(arguments.device, arguments.patterns):
            with torch.device(arguments.device):
                calls = make_calls()
            site = tuned(calls, Path(folder, "tuning.json"), arguments.budget)
            entry = site.entry
            ratios[pattern].append(entry.untuned_us / entry.tuned_us)
            times = (f"{us:9.1f}" for us in (entry.original_us, entry.untuned_us, entry.tuned_us))
            row = f"{pattern + ' ' + label:36} {' '.join(times)} {ratios[pattern][-1]:6.3f}"
            print(f"{row} {site.timed:5}  {entry.choice}", flush=True)
    for name, some in {**ratios, "all": [*itertools.chain(*ratios.values())]}.items():
        mean = statistics.geometric_mean(some)
        print(f"{name}: {len(some)} shapes, geometric mean {mean:.3f}, worst {max(some):.3f}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
