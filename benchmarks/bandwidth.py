"""Large RMSNorm and RoPE in bf16, beside a device copy of the same bytes.

python benchmarks/bandwidth.py --norms 4096x4096 --ropes full:8192
"""

from __future__ import annotations

from functools import partial

import sites
import torch
from results import Recorder, Table, argument_parser
from torch import Tensor

NORMS = ["4096x4096", "16384x2048", "8192x8192", "262144x128"]
ROPES = ["full:8192", "partial:8192", "complex:8192", "full:32768"]
HEADS, HEAD_DIM, PARTIAL_DIM = (32, 8), 128, 32
MOST_CALLS, TARGET = 8, 0.85
METHOD = (
    f"A norm has a residual add. RoPE turns {HEADS[0]} query and {HEADS[1]} key heads of "
    f"{HEAD_DIM} channels, or {PARTIAL_DIM} of them if partial. The copy reads and writes as many "
    "bytes in all as the operands and results hold, and is the faster of a plain and a captured "
    f"one. {sites.METHOD}"
)


def one_norm(x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
    residual = x + residual
    wide = residual.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return [weight * normed.to(x.dtype), residual]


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


def norm_site(shape: str) -> sites.Site:
    tokens, width = sites.sizes(shape)
    shapes = [(tokens, width), (tokens, width), (width,)]
    copies = sites.streamed(4 * tokens * width, MOST_CALLS)
    calls = [[torch.randn(shape, dtype=torch.bfloat16) for shape in shapes] for _ in copies]
    return sites.Site("rms_norm", one_norm, calls)


def rope_site(rope: str) -> sites.Site:
    kind, tokens = rope.split(":")
    count, width = int(tokens), {"full": HEAD_DIM, "partial": PARTIAL_DIM, "complex": HEAD_DIM // 2}

    def call() -> list[Tensor]:
        rotated = [torch.randn(count, heads, HEAD_DIM, dtype=torch.bfloat16) for heads in HEADS]
        angles = torch.randn(count, 1, width[kind])
        if kind == "complex":
            return [*rotated, torch.complex(angles.cos(), angles.sin())]
        return [*rotated, angles.cos().bfloat16(), angles.sin().bfloat16()]

    calls = [call() for _ in sites.streamed(2 * count * sum(HEADS) * HEAD_DIM, MOST_CALLS)]
    return sites.Site("rope", as_complex if kind == "complex" else halves, calls)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--norms", nargs="*", default=NORMS, metavar="TOKENSxWIDTH")
    parser.add_argument("--ropes", nargs="*", default=ROPES, metavar="full|partial|complex:TOKENS")
    arguments = parser.parse_args()

    targeted = {*NORMS, *ROPES} if arguments.device == "cuda" else set()
    groups = [("RMSNorm", norm_site, arguments.norms), ("RoPE", rope_site, arguments.ropes)]
    cases = [
        sites.Case(f"{name} {one}", partial(site, one), "copy", TARGET if one in targeted else None)
        for name, site, chosen in groups
        for one in chosen
    ]
    table = Table("Large RMSNorm and RoPE, bf16", "Share of a device copy's rate", METHOD)
    sites.measure(cases, Recorder("bandwidth", table, arguments), arguments)


if __name__ == "__main__":
    main()
