"""Skinny linear layers beside torch's matmul (cuBLAS on a GPU), with weights streamed from memory.

python benchmarks/linear.py --tokens 1 4 16
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable

import torch
from timing import (
    DEFAULT_DEVICE,
    DTYPES,
    describe_machine,
    kernel_timer,
    median_seconds,
    relative_error,
)

import opgraft

SHAPES = ["2624x6144", "2048x2048", "6144x2048", "4096x2048", "6144x4096", "16384x2048"]
SHAPES += ["6144x16384"]
STREAMED_BYTES = 300e6
"""Each timing goes through this much of different weights, so that no cache holds them."""
MOST_WEIGHTS = 160

Layers = Callable[[list[torch.Tensor], list[torch.Tensor]], list[torch.Tensor]]


def layers(xs: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.nn.functional.linear(x, weight) for x, weight in zip(xs, weights, strict=True)]


def compare(tokens: int, shape: str, arguments: argparse.Namespace) -> float:
    out_features, in_features = map(int, shape.split("x"))
    like = {"dtype": DTYPES[arguments.dtype], "device": arguments.device}
    x = torch.randn(tokens, in_features, **like)
    weight_bytes = out_features * in_features * x.element_size()
    count = min(max(round(STREAMED_BYTES / weight_bytes), 2), MOST_WEIGHTS)
    weights = [torch.randn(out_features, in_features, **like) for _ in range(count)]
    if arguments.layout == "in_out":
        weights = [weight.T.contiguous().T for weight in weights]
    # Layers on one tensor share launches.
    xs = [x if arguments.merge else x.clone() for _ in weights]

    torch.compiler.reset()
    options = {"policy": "always", "strict": True}
    grafted = torch.compile(layers, backend="opgraft", options=options, dynamic=False)
    contenders: dict[str, Layers] = {"torch": layers, "opgraft": grafted}
    exact = x.double() @ weights[0].double().T
    errors = {name: relative_error(run(xs, weights)[0], exact) for name, run in contenders.items()}
    assert opgraft.reports()[-1].fused["linear"] == count, opgraft.reports()[-1]
    assert errors["opgraft"] <= 2 * errors["torch"] + 1e-6, errors

    timers = {
        name: kernel_timer(lambda run=run: run(xs, weights), arguments.device)
        for name, run in contenders.items()
    }
    times = {name: total / count for name, total in median_seconds(timers, rounds=15).items()}
    columns = [
        f"{time * 1e6:8.1f} us {weight_bytes / time / 1e9:5.0f} GB/s" for time in times.values()
    ]
    speedup = times["torch"] / times["opgraft"]
    print(f"{tokens:6} {shape:>12} {' '.join(columns)} {speedup:7.2f}x", flush=True)
    return speedup


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--layout", choices=["out_in", "in_out"], default="out_in")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="OUTxIN")
    parser.add_argument("--merge", action="store_true", help="let four layers share a launch")
    arguments = parser.parse_args()

    print(f"{describe_machine(arguments.device)}, {arguments.dtype}, {arguments.layout}")
    print(f"{'tokens':>6} {'out x in':>12} {'torch':>22} {'opgraft':>22} {'speed-up':>8}")
    for tokens in arguments.tokens:
        speedups = [compare(tokens, shape, arguments) for shape in arguments.shapes]
        print(f"{tokens:6} geometric mean {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        main()
