"""Linear layers in onnxruntime, with its own MatMul and with our library.

python benchmarks/onnx_layers.py --shapes 1536x576 8192x2048 --tokens 1 8 128 --stored bf16 fp32
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from sessions import describe_runtime, milliseconds

import opgraft

STORED = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
_TOTAL_BYTES = 300e6
"""More than the caches hold."""


def layers(outputs: int, inputs: int, stored: str) -> onnx.ModelProto:
    """fp32 layers whose values fit `stored`. Each has its own input, so none merges."""
    count, random = max(int(_TOTAL_BYTES / (4 * outputs * inputs)), 1), np.random.default_rng(0)
    weights = (random.standard_normal((inputs, outputs), np.float32) for _ in range(count))
    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"]) for i in range(count)],
        "layers",
        [helper.make_tensor_value_info(f"x{i}", 1, ["tokens", inputs]) for i in range(count)],
        [helper.make_tensor_value_info(f"y{i}", 1, ["tokens", outputs]) for i in range(count)],
        [
            numpy_helper.from_array(weight.astype(STORED[stored]).astype(np.float32), f"w{i}")
            for i, weight in enumerate(weights)
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["1536x576", "8192x2048", "2048x8192"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 512])
    parser.add_argument("--stored", nargs="+", choices=STORED, default=["bf16"])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    print(describe_runtime())
    for shape, stored in itertools.product(arguments.shapes, arguments.stored):
        outputs, inputs = map(int, shape.split("x"))
        with tempfile.TemporaryDirectory() as folder:
            source, ours, library = (Path(folder, n) for n in ("in.onnx", "out.onnx", "lib.so"))
            onnx.save(layers(outputs, inputs, stored), source)
            opgraft.rewrite(source, ours, policy="always")
            opgraft.write_library(ours, library, target=arguments.target)
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library(str(library))
            sessions = {
                "stock": onnxruntime.InferenceSession(source),
                "opgraft": onnxruntime.InferenceSession(ours, options),
            }
        cells = []
        for tokens in arguments.tokens:
            x = np.ones((tokens, inputs), np.float32)
            feeds = {value.name: x for value in sessions["stock"].get_inputs()}
            times = milliseconds(sessions, feeds, arguments.rounds)
            rate = 2e-6 * tokens * inputs * outputs * len(feeds) / times["opgraft"]
            cells.append(f"{tokens}: {times['stock'] / times['opgraft']:.2f}x, {rate:.0f} GFLOPS")
        print(f"{shape} as {stored} | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
