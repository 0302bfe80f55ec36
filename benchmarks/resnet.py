"""ResNet-50's shapes with seeded weights, in fp16 and channels-last: Inductor and opgraft.

python benchmarks/resnet.py --batch 32
"""

from __future__ import annotations

import argparse
from functools import partial

import torch
from timing import describe_machine, median_seconds, relative_error, seconds
from transformers import ResNetConfig, ResNetModel

import opgraft

STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    batch = parser.parse_args().batch

    model = ResNetModel(ResNetConfig()).eval().cuda()
    images = torch.randn(batch, 3, 224, 224, device="cuda")
    exact = model(images).pooler_output
    like = {"dtype": torch.float16, "memory_format": torch.channels_last}
    model, images = model.to(**like), images.to(**like)

    mode = "reduce-overhead"
    forwards = {
        "Inductor": torch.compile(model, mode=mode),
        "opgraft": torch.compile(model, backend="opgraft", options={"mode": mode, "strict": True}),
    }
    errors = {name: relative_error(f(images).pooler_output, exact) for name, f in forwards.items()}
    timers = {
        name: partial(seconds, lambda f=f: [len(f(images)) for _ in range(STEPS)], "cuda")
        for name, f in forwards.items()
    }
    times = median_seconds(timers, rounds=9)
    print(
        f"{describe_machine('cuda')}, batch {batch}\n{str(opgraft.reports()[-1]).splitlines()[0]}"
    )
    for name, total in times.items():
        speedup = times["Inductor"] / total
        print(f"{name:10} {total / STEPS * 1e3:8.3f} ms {speedup:6.2f}x, error {errors[name]:.1e}")


if __name__ == "__main__":
    with torch.no_grad():
        torch.manual_seed(0)
        main()
