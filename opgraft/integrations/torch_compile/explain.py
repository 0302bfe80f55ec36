"""Plans a model as the backend would, without generating code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from opgraft.hosts.fx.host import FxHost, parts_of
from opgraft.hosts.fx.internals import make_boxed_func
from opgraft.integrations.torch_compile.graphs import (
    NO_GRAPH,
    call_once,
    inductor_settings,
    refuse_meta,
    setting_in_the_way,
    target_for,
)
from opgraft.integrations.torch_compile.whole_matmuls import trace_for
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.targets.detect import resolve_target
from opgraft.targets.schema import GpuTarget, Target


def explain(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dynamic: bool,
) -> Report:
    target, policy, mode = options.target, options.policy, options.mode
    settings = inductor_settings(options)
    cuda_graphs = settings.get("triton.cudagraphs", False)
    # Raised from inside Dynamo, an error would lose its type.
    name = resolve_target(target, []).name
    refuse_meta(model, inputs)
    if note := setting_in_the_way(settings):
        return Report(name, policy, [], [note])
    planned: list[tuple[Target, Report]] = []

    def plan(graph: GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        descriptor = target_for(options, inputs)
        for part in parts_of(graph):
            host = FxHost(part.graph, device_type=None, cuda_graphs=cuda_graphs)
            planned.append((descriptor, driver.run(host, descriptor, options)))
        return make_boxed_func(graph)

    call_once(model, inputs, kwargs, partial(trace_for, plan), dynamic)
    if not planned:
        raise ValueError(NO_GRAPH)
    descriptor = max((t for t, _ in planned), key=lambda t: isinstance(t, GpuTarget))
    on_gpu = isinstance(descriptor, GpuTarget)
    notes = [f"Planned for mode={mode!r}, with CUDA graphs."] if on_gpu and cuda_graphs else []
    return merged((report for _, report in planned), descriptor.name, policy, notes)
