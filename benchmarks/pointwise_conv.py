"""ResNet-50's 1x1 convolutions with their epilogues, beside cuDNN with a tail from Inductor.

python benchmarks/pointwise_conv.py --layers 64x256x56:add
"""

from __future__ import annotations

import argparse
from functools import partial

import sites
import torch
import torch.nn.functional as F
from results import Recorder, Row, Table, argument_parser, geometric_mean
from timing import DTYPES
from torch import Tensor

LAYERS = ["64x64x56:relu", "64x256x56:add", "64x256x56:norm", "256x64x56:relu"]
LAYERS += ["256x128x56:relu", "128x512x28:add", "256x512x56:stride", "512x128x28:relu"]
LAYERS += ["512x256x28:relu", "256x1024x14:add", "512x1024x28:stride", "1024x256x14:relu"]
LAYERS += ["1024x512x14:relu", "512x2048x7:add", "1024x2048x14:stride", "2048x512x7:relu"]
BATCH, MOST_CALLS, TARGET = 32, 8, 1.4
FORMATS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}
METHOD = (
    "Each distinct 1x1 layer of ResNet-50 counts once, as inputs x outputs x input side. All have "
    "BatchNorm: `norm` has nothing more, `relu` a ReLU, `add` a residual and a ReLU, and `stride` "
    f"is a shortcut of stride 2. {sites.METHOD}"
)


def normed(x: Tensor, weight: Tensor, *statistics: Tensor) -> Tensor:
    return F.batch_norm(F.conv2d(x, weight), *statistics)


def strided(x: Tensor, weight: Tensor, *statistics: Tensor) -> Tensor:
    return F.batch_norm(F.conv2d(x, weight, stride=2), *statistics)


def rectified(x: Tensor, weight: Tensor, *statistics: Tensor) -> Tensor:
    return F.relu(normed(x, weight, *statistics))


def block(x: Tensor, residual: Tensor, weight: Tensor, *statistics: Tensor) -> Tensor:
    return F.relu(normed(x, weight, *statistics) + residual)


KINDS = {"norm": normed, "stride": strided, "relu": rectified, "add": block}


def site(layer: str, arguments: argparse.Namespace) -> sites.Site:
    shape, kind = layer.split(":")
    (inputs, outputs, side), dtype = sites.sizes(shape), DTYPES[arguments.dtype]

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype).contiguous(memory_format=FORMATS[arguments.format])

    def call() -> list[Tensor]:
        channels = [inputs, outputs] if kind == "add" else [inputs]
        images = [random(arguments.batch, count, side, side) for count in channels]
        statistics = [torch.rand(outputs, dtype=dtype) + 0.5 for _ in range(4)]
        return [*images, random(outputs, inputs, 1, 1) / inputs**0.5, *statistics]

    copies = sites.streamed(sum(tensor.nbytes for tensor in call()), MOST_CALLS)
    return sites.Site("pointwise_conv", KINDS[kind], [call() for _ in copies])


def mean(targeted: bool, rows: list[Row]) -> list[Row]:
    layers = [row for row in rows if row.name in LAYERS]
    return geometric_mean("ResNet-50's layers", layers, len(LAYERS), TARGET if targeted else None)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="fp16")
    parser.add_argument("--format", choices=FORMATS, default="channels_last")
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="INxOUTxSIDE:KIND")
    arguments = parser.parse_args()

    settings = [arguments.dtype, arguments.format, f"batch {arguments.batch}"]
    variant = [word for word in settings if word not in ("fp16", "channels_last", f"batch {BATCH}")]
    library = "cuDNN" if arguments.device == "cuda" else "torch"
    title = f"1x1 convolution with its epilogue, {', '.join(settings)}"
    table = Table(title, f"Speed-up over {library} with a tail from Inductor", METHOD)
    name = "-".join(["pointwise_conv", *variant]).replace(" ", "")
    summarise = partial(mean, arguments.device == "cuda" and not variant)
    cases = [sites.Case(one, partial(site, one, arguments), "Inductor") for one in arguments.layers]
    sites.measure(cases, Recorder(name, table, arguments, summarise), arguments)


if __name__ == "__main__":
    main()
