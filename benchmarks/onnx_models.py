"""ResNet-50 and both all-MiniLM-L6-v2 files in onnxruntime, before and after `opgraft.rewrite`.

python benchmarks/onnx_models.py --folder build
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sessions import describe_runtime, errors, milliseconds
from transformers import AutoModelForImageClassification

import opgraft


def cases(folder: Path) -> Iterator[tuple[str, Path, dict[str, np.ndarray]]]:
    resnet, image = folder / "resnet-50.onnx", torch.randn(1, 3, 224, 224)
    if not resnet.exists():
        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
        torch.onnx.export(model, (image,), resnet, input_names=["image"], verbose=False)
    yield "resnet-50, one image", resnet, {"image": image.numpy()}
    for name in ("model", "model_quantized"):
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))
        for tokens in (8, 128):
            ids = torch.randint(1000, 30000, (1, tokens)).numpy()
            feeds = {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids * 0}
            yield f"MiniLM {name}.onnx, {tokens} tokens", path, feeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build"))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    print(describe_runtime())
    for title, source, feeds in cases(arguments.folder):
        print(f"\n{title}")
        sessions = {"stock": onnxruntime.InferenceSession(source)}
        for policy in ("profitable", "always"):
            rewritten = arguments.folder / f"{policy}.{source.name}"
            print(str(opgraft.rewrite(source, rewritten, policy=policy)).splitlines()[0])
            sessions[policy] = opgraft.inference_session(rewritten)
            sessions[f"{policy}, no library"] = onnxruntime.InferenceSession(rewritten)
        times, error = milliseconds(sessions, feeds, arguments.rounds), errors(sessions, feeds)
        for name, time in times.items():
            print(
                f"{name:24} {time:8.2f} ms {times['stock'] / time:5.2f}x, error {error[name]:.1e}"
            )


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
