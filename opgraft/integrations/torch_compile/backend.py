"""`torch.compile(model, backend="opgraft")`: Inductor, with our pipeline as one of its passes."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from opgraft.common.messages import forget, warn_of_failure, warn_once
from opgraft.integrations.torch_compile import direct_calls
from opgraft.integrations.torch_compile.file_guards import guard_files
from opgraft.integrations.torch_compile.graft_pass import (
    GraftPass,
    PassChain,
    build_kernels,
    context_digest,
    take_outcomes,
)
from opgraft.integrations.torch_compile.graphs import (
    gradients_in_the_way,
    inductor_settings,
    refuse_torch_in_a_spaced_path,
    require_runner,
    setting_in_the_way,
    stand_in_note,
    target_for,
)
from opgraft.integrations.torch_compile.whole_matmuls import without_matmul_rules
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.runtime.launch import device_type_for
from opgraft.targets.schema import Target

_reports: list[Report] = []
direct_calls.install()


def reports() -> list[Report]:
    """One report for each graph that torch.compile has given us, and each rewritten program."""
    return list(_reports)


def keep_report(report: Report) -> None:
    _reports.append(report)


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    guard_files(options or {})
    chosen = Options.parse({"mode": mode, **(options or {})})
    settings, target = inductor_settings(chosen), target_for(chosen, inputs)
    require_runner(target, chosen.emulate)
    if note := gradients_in_the_way(graph) or setting_in_the_way(settings):
        warn_once(note)
        keep_report(Report(target.name, chosen.policy, [], [note]))
        return compile_fx(graph, inputs, config_patches=settings)
    try:
        return _with_our_pass(graph, inputs, chosen, target, dict(settings))
    except (RestartAnalysis, SkipFrame):
        raise  # Dynamo steers by these.
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        refuse_torch_in_a_spaced_path(cause)
        if chosen.strict:
            raise

    # Under another cache key, so that a mended machine grafts again. If this raises too, the
    # failure was not ours.
    compiled = compile_fx(graph, inputs, config_patches=settings)
    warn_of_failure(cause, "a graph is left to Inductor")
    note = f"opgraft failed, so this graph is left to Inductor. {type(cause).__name__}: {cause}"
    keep_report(Report(target.name, chosen.policy, [], [note]))
    return compiled


def _with_our_pass(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    target: Target,
    settings: dict[str, Any],
) -> Any:
    devices = sorted({value.device.type for value in inputs if isinstance(value, Tensor)})
    device_type = device_type_for(target.kernels, devices, options.emulate)
    cuda_graphs = settings.get("triton.cudagraphs", config.triton.cudagraphs)
    pads = target.kernels == "triton" and config.shape_padding and config.pattern_matcher
    if pads:
        settings["shape_padding"] = False
    ours = GraftPass(target, options, device_type, cuda_graphs, pads, context_digest(graph, inputs))
    theirs = config.post_grad_custom_pre_pass or ()
    passes = (*theirs, ours) if isinstance(theirs, Sequence) else (theirs, ours)
    settings["post_grad_custom_pre_pass"] = PassChain(passes)

    take_outcomes()  # A compile that failed may have left one.
    compiled = compile_fx(
        graph, inputs, config_patches=settings, decompositions=without_matmul_rules()
    )
    outcomes = take_outcomes()
    build_kernels([call for outcome in outcomes for call in outcome.calls])
    report = merged((outcome.report for outcome in outcomes), target.name, options.policy, [])
    report.files.update(options.files)  # Inductor's cache does not hold them.
    keep_report(report)
    for note in report.notes if report.found else ():
        warn_once(note)
    if report.launches and (stand_in := stand_in_note(target, device_type)):
        report.notes.append(stand_in)
    if report.found and device_type not in devices:
        where = f"runs on {device_type}, and this graph on {' and '.join(devices)}"
        warn_once(f"The target {target.name} {where}, so it is left to Inductor.")
    return compiled


def _reset() -> None:
    """`torch.compiler.reset()` calls this."""
    forget()
    direct_calls.forget()
    if cuda_graphs := sys.modules.get("torch._inductor.cudagraph_trees"):
        cuda_graphs.reset_cudagraph_trees()


# A function, not an object: transformers copies its compile config deeply.
backend.reset = _reset  # type: ignore[attr-defined]
