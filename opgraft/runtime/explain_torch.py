"""Plans a model as the backend would, without generating code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo.convert_frame import register_bytecode_hook
from torch.fx import GraphModule

from opgraft import pipeline
from opgraft.hosts.fx.host import FxHost
from opgraft.lowering.descriptor import GpuTarget, Target
from opgraft.options import Options
from opgraft.report import Report, merged
from opgraft.runtime.detect import resolve_target
from opgraft.runtime.graphs import inductor_settings, setting_in_the_way, target_for
from opgraft.runtime.whole_matmuls import trace_for


def explain(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dynamic: bool,
) -> Report:
    target, policy, mode = options.target, options.policy, options.mode
    settings = inductor_settings(options)
    replayed = settings.get("triton.cudagraphs", False)
    # Raised from inside Dynamo, an error would lose its type.
    name = resolve_target(target, []).name
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    if any(getattr(value, "is_meta", False) for value in (*inputs, *parameters)):
        raise ValueError(
            "torch drops all work on the meta device: put the model on the CPU instead"
        )
    if note := setting_in_the_way(settings):
        return Report(name, policy, [], [note])
    planned: list[tuple[Target, Report]] = []

    def plan(graph: GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        descriptor = target_for(options, inputs)
        for part in (child for child in graph.modules() if isinstance(child, GraphModule)):
            host = FxHost(part.graph, device_type=None, replayed=replayed)
            planned.append((descriptor, pipeline.run(host, descriptor, options)))
        return make_boxed_func(graph)

    backend = partial(trace_for, plan)
    # Dynamo's limits on recompiling a function would hide graphs from us.
    no_limits = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    with torch.no_grad(), _leaving_no_compiled_code(), torch._dynamo.config.patch(no_limits):
        uncompiled = getattr(model, "_orig_mod", model)
        torch.compile(_call, backend=backend, dynamic=dynamic)(uncompiled, inputs, kwargs)
    if not planned:
        raise ValueError(
            "torch.compile found no graph: the call does no tensor work that it traces"
        )
    descriptor = max((t for t, _ in planned), key=lambda t: isinstance(t, GpuTarget))
    on_gpu = isinstance(descriptor, GpuTarget)
    notes = [f"Planned for mode={mode!r}, with CUDA graphs."] if on_gpu and replayed else []
    return merged((report for _, report in planned), descriptor.name, policy, notes)


def _call(self: Callable[..., Any], inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Named `self`, the model is the root of every module path."""
    return self(*inputs, **kwargs)


@contextlib.contextmanager
def _leaving_no_compiled_code() -> Iterator[None]:
    """Dynamo keeps it on the user's functions, where it counts towards their recompile limit."""
    compiled: list[CodeType] = []
    try:
        with register_bytecode_hook(lambda code, _: compiled.append(code)):
            yield
    finally:
        for code in compiled:
            reset_code(code)
