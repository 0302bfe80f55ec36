"""Skinny linear layers beside torch's matmul (cuBLAS on a GPU), with weights streamed from memory.

python benchmarks/linear.py --tokens 1 4 16
"""

from __future__ import annotations

import argparse
from functools import partial

import sites
import torch
from results import Recorder, Row, Table, argument_parser, geometric_mean
from timing import DTYPES

SHAPES = ["2624x6144", "2048x2048", "6144x2048", "4096x2048", "6144x4096", "16384x2048"]
SHAPES += ["6144x16384"]
TARGETS = {
    "1 token": ([1], 1.35),
    "2 tokens": ([2], 1.25),
    "3 to 4 tokens": ([3, 4], 1.15),
    "5 to 16 tokens": ([5, 8, 16], 1.10),
}
MOST_WEIGHTS = 160
METHOD = f"Shapes are outputs x inputs. The weights add up to about 300 MB. {sites.METHOD}"


def site(shape: str, tokens: int, arguments: argparse.Namespace) -> sites.Site:
    (outputs, inputs), dtype = sites.sizes(shape), DTYPES[arguments.dtype]
    copies = sites.streamed(outputs * inputs * dtype.itemsize, MOST_WEIGHTS)
    weights = [torch.randn(outputs, inputs, dtype=dtype) for _ in copies]
    if arguments.layout == "in_out":
        weights = [weight.T.contiguous().T for weight in weights]
    xs = [torch.randn(tokens, inputs, dtype=dtype) for _ in copies]
    # Layers on one tensor share launches.
    calls = [[xs[0 if arguments.merge else i], weights[i]] for i in copies]
    return sites.Site("linear", torch.nn.functional.linear, calls)


def means(targeted: bool, rows: list[Row]) -> list[Row]:
    summary = []
    for name, (counts, bound) in TARGETS.items():
        members = [row for row in rows if row.facts.get("tokens") in counts]
        members = [row for row in members if not targeted or row.facts["shape"] in SHAPES]
        needed = len(counts) * len(SHAPES)
        summary += geometric_mean(name, members, needed, bound if targeted else None)
    return summary


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--layout", choices=["out_in", "in_out"], default="out_in")
    counts = [count for some, _ in TARGETS.values() for count in some]
    parser.add_argument("--tokens", type=int, nargs="+", default=counts)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="OUTxIN")
    parser.add_argument("--merge", action="store_true", help="let four layers share a launch")
    arguments = parser.parse_args()

    variant = [arguments.dtype, arguments.layout, "merged" * arguments.merge]
    variant = [word for word in variant if word not in ("bf16", "out_in", "")]
    peer = "cuBLAS" if arguments.device == "cuda" else "torch"
    title = f"Skinny linear layers, {', '.join(variant) or 'bf16'}"
    summarise = partial(means, arguments.device == "cuda" and not variant)
    table = Table(title, f"Speed-up over {peer}", METHOD)
    recorder = Recorder("-".join(["linear", *variant]), table, arguments, summarise)
    cases = [
        sites.Case(
            f"{shape}, {sites.counted(tokens)}",
            partial(site, shape, tokens, arguments),
            "eager",
            facts={"shape": shape, "tokens": tokens},
        )
        for tokens in arguments.tokens
        for shape in arguments.shapes
    ]
    sites.measure(cases, recorder, arguments)


if __name__ == "__main__":
    main()
