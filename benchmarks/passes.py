"""The time that our passes take on a Llama-shaped decoder, from the import to the graft.

python benchmarks/passes.py --layers 3 10 32 100
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from timing import describe_machine
from transformers import AutoModelForCausalLM, LlamaConfig

import opgraft.runtime.torch_ops  # noqa: F401 (registers the ops)
from opgraft.hosts.fx.host import FxHost
from opgraft.integrations.torch_compile.graphs import target_for
from opgraft.integrations.torch_compile.whole_matmuls import trace_for
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options

OPTIONS = Options(policy="always")


def timed(layers: int, graph: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
    nodes, target, start = len(graph.graph.nodes), target_for(OPTIONS, inputs), time.perf_counter()
    report = driver.run(FxHost(graph.graph, device_type="cpu", cuda_graphs=False), target, OPTIONS)
    seconds = time.perf_counter() - start
    assert report.fused["gated_mlp"] == layers, report
    print(f"{layers:6} {nodes:7} {seconds:8.2f} {seconds / nodes * 1e6:10.0f}", flush=True)
    graph.recompile()
    return make_boxed_func(graph)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[3, 32])
    arguments = parser.parse_args()

    print(f"{describe_machine('cpu')}\n{'layers':>6} {'nodes':>7} {'seconds':>8} {'us a node':>10}")
    for layers in arguments.layers:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 100}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(num_hidden_layers=layers, **sizes, **heads)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        torch.compiler.reset()
        backend = partial(trace_for, partial(timed, layers))
        torch.compile(model, backend=backend, fullgraph=True)(torch.tensor([[1]]), use_cache=False)


if __name__ == "__main__":
    with torch.no_grad():
        main()
