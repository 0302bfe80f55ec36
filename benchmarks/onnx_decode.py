"""SmolLM2-135M in onnxruntime: as exported, after onnxscript's optimiser, and after opgraft.

python benchmarks/onnx_decode.py --folder build --tokens 1 128
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import onnx_ir
import onnxruntime
from onnxscript.rewriter.ort_fusions import optimize_for_ort
from sessions import describe_runtime, errors, megabytes_of, milliseconds

import opgraft

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import onnx_llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=onnx_llm.REPOSITORY)
    parser.add_argument("--folder", type=Path, default=Path("build"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--past", type=int, default=32, help="cached tokens in a decode step")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    source = onnx_llm.exported(arguments.model, arguments.folder)
    peer, ours, both = (source.with_suffix(f".{name}.onnx") for name in ("ort", "opgraft", "both"))
    if not peer.exists():
        onnx_ir.save(
            optimize_for_ort(onnx_ir.load(source))[0], peer, external_data=f"{peer.name}.data"
        )
    print(describe_runtime())
    print(str(opgraft.rewrite(source, ours)).splitlines()[0])
    opgraft.rewrite(peer, both)
    contenders = {
        "stock": (source, onnxruntime.InferenceSession),
        "optimize_for_ort": (peer, onnxruntime.InferenceSession),
        "opgraft": (ours, opgraft.inference_session),
        "opgraft, no library": (ours, onnxruntime.InferenceSession),
        "both": (both, opgraft.inference_session),
        "both, no library": (both, onnxruntime.InferenceSession),
    }
    sessions = {name: start(path) for name, (path, start) in contenders.items()}

    random, empty = np.random.default_rng(0), onnx_llm.empty_cache(sessions["stock"])
    ids = random.integers(1000, size=max(arguments.past, *arguments.tokens)).tolist()
    present = sessions["stock"].run(None, onnx_llm.feeds_for(ids[: arguments.past], empty))[1:]
    for tokens in arguments.tokens:
        cache = dict(zip(empty, present, strict=True)) if tokens == 1 else empty
        feeds = onnx_llm.feeds_for(ids[:tokens], cache)
        times, error = milliseconds(sessions, feeds, arguments.rounds), errors(sessions, feeds)
        title = f"a step after {arguments.past}" if tokens == 1 else f"a prompt of {tokens}"
        print(f"\n{title} tokens")
        for name, time in times.items():
            size = megabytes_of(contenders[name][0])
            print(
                f"{name:20} {time:8.2f} ms {times['stock'] / time:5.2f}x, error {error[name]:.1e}, "
                f"file {size:.0f} MB" + (f" at {size / time:.1f} GB/s" if tokens == 1 else "")
            )


if __name__ == "__main__":
    main()
