"""`torch.compile(model, backend="opgraft")`: Inductor, with our pipeline as one of its passes."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from opgraft.options import Options
from opgraft.report import Report, merged
from opgraft.runtime import cpp_build, direct_calls
from opgraft.runtime.graft_pass import GraftPass, PassChain, context_digest, take_reports
from opgraft.runtime.graphs import (
    gradients_in_the_way,
    inductor_settings,
    setting_in_the_way,
    target_for,
)
from opgraft.runtime.launch import device_type_for
from opgraft.runtime.whole_matmuls import without_matmul_rules

_reports: list[Report] = []
direct_calls.install()


def reports() -> list[Report]:
    """One report for each graph that torch.compile has given us, oldest first."""
    return list(_reports)


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    chosen = Options.parse({"mode": mode, **(options or {})})
    settings, target = inductor_settings(chosen), target_for(chosen, inputs)
    if note := gradients_in_the_way(graph) or setting_in_the_way(settings):
        _warn_once(note)
        _reports.append(Report(target.name, chosen.policy, [], [note]))
        return compile_fx(graph, inputs, config_patches=settings)

    if target.kernels == "cpu":
        cpp_build.find_compiler()
    device_type = device_type_for(target.kernels)
    replayed = settings.get("triton.cudagraphs", config.triton.cudagraphs)
    pads = target.kernels == "triton" and config.shape_padding and config.pattern_matcher
    if pads:
        settings["shape_padding"] = False
    ours = GraftPass(target, chosen, device_type, replayed, pads, context_digest(graph, inputs))
    theirs = config.post_grad_custom_pre_pass or ()
    passes = (*theirs, ours) if isinstance(theirs, Sequence) else (theirs, ours)
    settings["post_grad_custom_pre_pass"] = PassChain(passes)

    take_reports()  # A compile that failed may have left one.
    compiled = compile_fx(
        graph, inputs, config_patches=settings, decompositions=without_matmul_rules()
    )
    report = merged(take_reports(), target.name, chosen.policy, [])
    _reports.append(report)
    devices = sorted({value.device.type for value in inputs if isinstance(value, Tensor)})
    if report.found and device_type not in devices:
        where = f"runs on {device_type}, and this graph on {' and '.join(devices)}"
        _warn_once(f"The target {target.name} {where}, so it is left to Inductor.")
    return compiled


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"opgraft: {message}", stacklevel=1)


def _reset() -> None:
    """`torch.compiler.reset()` calls this."""
    _warn_once.cache_clear()
    if cuda_graphs := sys.modules.get("torch._inductor.cudagraph_trees"):
        cuda_graphs.reset_cudagraph_trees()


# A function, not an object: transformers copies its compile config deeply.
backend.reset = _reset  # type: ignore[attr-defined]
