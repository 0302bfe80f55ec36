"""A 1x1 convolution with BatchNorm, a residual and ReLU, beside torch's and Inductor's kernels.

python benchmarks/pointwise_conv.py --dtype fp16
"""

from __future__ import annotations

import argparse

import torch
import torch.nn.functional as F
from beside_inductor import HEADER, compare
from timing import DEFAULT_DEVICE, DTYPES, describe_machine
from torch import Tensor

CALLS = 8
SHAPES = ["32x64x256x56", "32x256x64x56", "32x128x512x28", "32x1024x256x14", "32x512x2048x7"]
SHAPES += ["1x64x256x56", "1x2048x512x7", "32x24x144x56"]
FORMATS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}


def block(x: Tensor, residual: Tensor, weight: Tensor, *statistics: Tensor) -> Tensor:
    return F.relu(F.batch_norm(F.conv2d(x, weight), *statistics) + residual)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=DEFAULT_DEVICE)
    parser.add_argument("--dtype", choices=DTYPES, default="fp16")
    parser.add_argument("--format", choices=FORMATS, default="channels_last")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BATCHxINxOUTxSIDE")
    arguments = parser.parse_args()

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, device=arguments.device).to(DTYPES[arguments.dtype])
        return values.contiguous(memory_format=FORMATS[arguments.format]) if shape[1:] else values

    print(f"{describe_machine(arguments.device)}, {arguments.dtype}, {arguments.format}\n{HEADER}")
    for shape in arguments.shapes:
        batch, inputs, outputs, side = map(int, shape.split("x"))
        stored = [random(outputs, inputs, 1, 1) / inputs**0.5]
        stored += [random(outputs).abs() + 0.5 for _ in range(4)]
        calls = [
            [*(random(batch, channels, side, side) for channels in (inputs, outputs)), *stored]
            for _ in range(CALLS)
        ]
        compare(shape, "pointwise_conv", block, calls, block(*(t.double() for t in calls[0])))


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        main()
