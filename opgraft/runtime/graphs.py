"""What the backend and `explain` both need to know about a graph that Dynamo hands them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch.fx import GraphModule

from opgraft.lowering.descriptor import Target
from opgraft.options import Options, require_known
from opgraft.report import Report
from opgraft.runtime.detect import resolve_target


def target_for(options: Options, inputs: Sequence[Any]) -> Target:
    return resolve_target(options.target, [t.device for t in inputs if isinstance(t, torch.Tensor)])


def inductor_settings(options: Options) -> dict[str, Any]:
    mode = options.mode or "default"
    require_known("mode", [mode], torch._inductor.list_mode_options())
    return dict(torch._inductor.list_mode_options(mode))


def why_left_to_inductor(graph: GraphModule) -> str | None:
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    computed = (t for t in results if isinstance(t, torch.Tensor))
    if any(tensor.requires_grad and not tensor.is_leaf for tensor in computed):
        return (
            "This graph needs gradients, so it is left to Inductor. For opgraft's kernels, call "
            "the model under torch.no_grad() or torch.inference_mode()."
        )
    if torch._inductor.config.freezing:
        return (
            "Inductor's freezing repacks weights for its own kernels, so this graph is left to it. "
            "For opgraft's kernels, turn off torch._inductor.config.freezing."
        )
    if torch._inductor.config.cpp_wrapper:
        return (
            "Inductor's C++ wrapper cannot pass on the arguments of opgraft's kernels, so this "
            "graph is left to Inductor. For them, turn off torch._inductor.config.cpp_wrapper."
        )
    return None


def merged(reports: Iterable[Report], target: str, policy: str, notes: Iterable[str]) -> Report:
    return Report(target, policy, [site for part in reports for site in part.sites], list(notes))
