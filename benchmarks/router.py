"""An fp32 router on a bf16 activation, beside Inductor's cast and fp32 matmul.

python benchmarks/router.py --tokens 1 16 256 4096 16384
"""

from __future__ import annotations

import argparse

import torch
from beside_inductor import HEADER, compare
from timing import DEFAULT_DEVICE, DTYPES, describe_machine

CALLS = 8


def router(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x.float(), weight.float())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    parser.add_argument("--weight", choices=DTYPES, default="fp32")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 256, 4096, 16384])
    parser.add_argument("--shapes", nargs="+", default=["192x4096", "128x6144"], metavar="OUTxIN")
    arguments = parser.parse_args()

    print(f"{describe_machine(arguments.device)}, {arguments.weight} weight\n{HEADER}")
    for shape in arguments.shapes:
        experts, width = map(int, shape.split("x"))
        weight = (torch.randn(experts, width, device=arguments.device) / 8).to(
            DTYPES[arguments.weight]
        )
        for tokens in arguments.tokens:
            xs = (torch.randn(CALLS, tokens, width, device=arguments.device) / 8).bfloat16()
            exact = xs[0].double() @ weight.double().T
            compare(f"{shape}, {tokens} tokens", "router", router, [(x, weight) for x in xs], exact)


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        main()
