"""Plans a model as the backend would, without generating code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from opgraft.hosts.fx.host import FxHost, parts_of
from opgraft.hosts.fx.internals import make_boxed_func
from opgraft.integrations.torch_compile import graphs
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
    settings = graphs.inductor_settings(options)
    cuda_graphs = settings.get("triton.cudagraphs", False)
    # Raised from inside Dynamo, an error would lose its type.
    name = resolve_target(options.target, []).name
    graphs.refuse_bad_call(model, inputs)
    if note := graphs.setting_obstacle(settings):
        return Report(name, options.policy, [], [note])
    planned: list[tuple[Target, Report]] = []

    def plan(graph: GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        descriptor = graphs.target_for(options, inputs)
        for part in parts_of(graph):
            host = FxHost(part.graph, device_type=None, cuda_graphs=cuda_graphs)
            planned.append((descriptor, driver.run(host, descriptor, options)))
        return make_boxed_func(graph)

    graphs.call_once(model, inputs, kwargs, partial(trace_for, plan), dynamic)
    if not planned:
        raise ValueError(graphs.NO_GRAPH)
    descriptor = max((t for t, _ in planned), key=lambda t: isinstance(t, GpuTarget))
    has_cuda_graphs = cuda_graphs and isinstance(descriptor, GpuTarget)
    notes = [f"Planned for mode={options.mode!r}, with CUDA graphs."] if has_cuda_graphs else []
    return merged((report for _, report in planned), descriptor.name, options.policy, notes)
