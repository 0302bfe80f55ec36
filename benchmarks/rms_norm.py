"""A residual add and RMSNorm beside Inductor's kernel for them, on activations from memory.

python benchmarks/rms_norm.py --shapes 1x2048 4096x4096
"""

from __future__ import annotations

import argparse

import torch
from timing import DEFAULT_DEVICE, describe_machine, kernel_timer, median_seconds, relative_error

import opgraft

COPIES = 8
"""Each timing goes through this many different inputs."""


def one_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    residual = x + residual
    wide = residual.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return [weight * normed.to(x.dtype), residual]


def compare(shape: str, device: str) -> None:
    tokens, width = map(int, shape.split("x"))
    like = {"dtype": torch.bfloat16, "device": device}
    rows = [[torch.randn(tokens, width, **like) for _ in range(2)] for _ in range(COPIES)]
    weight = torch.randn(width, **like)

    torch.compiler.reset()
    always = {"backend": "opgraft", "options": {"policy": "always", "strict": True}}
    contenders = {
        "Inductor": torch.compile(one_norm, dynamic=False),
        "opgraft": torch.compile(one_norm, dynamic=False, **always),
    }
    exact = one_norm(*(tensor.float() for tensor in (*rows[0], weight)))[0]
    eager_error = relative_error(one_norm(*rows[0], weight)[0], exact)
    assert relative_error(contenders["opgraft"](*rows[0], weight)[0], exact) <= 1.1 * eager_error
    assert opgraft.reports()[-1].fused["rms_norm"] == 1

    timers = {
        name: kernel_timer(lambda run=run: [run(*pair, weight)[0].shape for pair in rows], device)
        for name, run in contenders.items()
    }
    times = {name: total / COPIES for name, total in median_seconds(timers, rounds=15).items()}
    moved = 4 * rows[0][0].nbytes
    columns = [f"{time * 1e6:8.1f} us {moved / time / 1e9:5.0f} GB/s" for time in times.values()]
    print(
        f"{shape:>14} {' '.join(columns)} {times['Inductor'] / times['opgraft']:7.2f}x", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    shapes = ["1x2048", "16x4096", "512x2048", "4096x4096", "32768x128"]
    parser.add_argument("--shapes", nargs="+", default=shapes, metavar="TOKENSxWIDTH")
    arguments = parser.parse_args()

    print(f"{describe_machine(arguments.device)}, bf16")
    print(f"{'tokens x width':>14} {'Inductor':>22} {'opgraft':>22} {'speed-up':>8}")
    for shape in arguments.shapes:
        compare(shape, arguments.device)


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        main()
