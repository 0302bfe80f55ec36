"""RoPE on a bf16 query and key, beside Inductor's kernels.

python benchmarks/rope.py --tokens 1 512 8192
"""

from __future__ import annotations

import argparse

import torch
from beside_inductor import HEADER, compare
from timing import DEFAULT_DEVICE, describe_machine
from torch import Tensor

CALLS, HEADS, HEAD_DIM = 8, (32, 8), 128


def halves(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """It is partial if the tables are narrower than a head."""

    def rotate(x: Tensor) -> Tensor:
        width = cos.shape[-1]
        a, b = x[..., :width].chunk(2, -1)
        return torch.cat([x[..., :width] * cos + torch.cat([-b, a], -1) * sin, x[..., width:]], -1)

    return [rotate(query), rotate(key)]


def as_complex(query: Tensor, key: Tensor, turns: Tensor) -> list[Tensor]:
    def rotate(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    return [rotate(query), rotate(key)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 512, 8192])
    arguments = parser.parse_args()

    print(f"{describe_machine(arguments.device)}\n{HEADER}")
    for tokens in arguments.tokens:
        with torch.device(arguments.device):
            angles = torch.randn(tokens, 1, HEAD_DIM)
            pairs = [
                [torch.randn(tokens, n, HEAD_DIM).bfloat16() for n in HEADS] for _ in range(CALLS)
            ]
        full = [angles.cos().bfloat16(), angles.sin().bfloat16()]
        cases = {
            "full": (halves, full),
            "partial": (halves, [table[..., :32].contiguous() for table in full]),
            "complex": (as_complex, [torch.exp(1j * angles[..., ::2])]),
        }
        for name, (function, tables) in cases.items():
            exact = function(*(x.double() for x in pairs[0]), *tables)[0]
            compare(
                f"{name}, {tokens} tokens", "rope", function, [(*p, *tables) for p in pairs], exact
            )


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        main()
