"""An fp32 router on a bf16 activation, beside eager's upcast and fp32 matmul.

python benchmarks/router.py --tokens 1 16 256 4096 16384
"""

from __future__ import annotations

from functools import partial

import sites
import torch
from results import Recorder, Table, argument_parser
from timing import DTYPES

SHAPES = ["192x4096", "128x6144"]
MOST_CALLS = 8
SPLIT_ERROR = 2e-5
METHOD = (
    "Shapes are experts x inputs. Each call has a weight of its own, so each pays for its own "
    f"split, and the weights fit in an H100's L2. The split may add {SPLIT_ERROR} to the error. "
    f"{sites.METHOD}"
)


def router(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x.float(), weight.float())


def site(shape: str, tokens: int, dtype: str) -> sites.Site:
    experts, width = sites.sizes(shape)
    calls = [
        [torch.randn(tokens, width).bfloat16(), torch.randn(experts, width, dtype=DTYPES[dtype])]
        for _ in sites.streamed(2 * tokens * width, MOST_CALLS)
    ]
    return sites.Site("router", router, calls, SPLIT_ERROR)


def target(tokens: int) -> float | None:
    return 2 if tokens <= 256 else 6 if tokens >= 4096 else None


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--weight", choices=DTYPES, default="fp32")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 4096, 16384])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="OUTxIN")
    arguments = parser.parse_args()

    dtype = arguments.weight
    targeted = arguments.device == "cuda" and dtype == "fp32"
    table = Table(f"Router, {dtype} weight", "Speed-up over fp32 F.linear with its upcast", METHOD)
    cases = [
        sites.Case(
            f"{shape}, {sites.counted(tokens)}",
            partial(site, shape, tokens, dtype),
            "eager",
            target(tokens) if targeted and shape in SHAPES else None,
        )
        for shape in arguments.shapes
        for tokens in arguments.tokens
    ]
    name = "router" if dtype == "fp32" else f"router-{dtype}"
    sites.measure(cases, Recorder(name, table, arguments), arguments)


if __name__ == "__main__":
    main()
