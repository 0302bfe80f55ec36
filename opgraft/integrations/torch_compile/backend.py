"""`torch.compile(model, backend="opgraft")`: Inductor, with our pipeline as one of its passes."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from opgraft.common.extras import Unavailable
from opgraft.common.messages import forget, warn_of_failure, warn_once
from opgraft.hosts.fx import internals
from opgraft.hosts.fx.internals import compile_fx
from opgraft.integrations.torch_compile import graphs
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.runtime.runs import Run
from opgraft.targets.catalog import own_files
from opgraft.targets.schema import Target

_reports: list[Report] = []
_missing: Unavailable | None = None
"""A private name that this torch lacks. Every graph is then left to Inductor."""

try:
    from opgraft.hosts.fx.internals import BackendCompilerFailed, CppCompileError, inductor_config
    from opgraft.integrations.torch_compile import direct_calls, graft_pass
    from opgraft.integrations.torch_compile.attention_patterns import checking_attention
    from opgraft.integrations.torch_compile.whole_matmuls import decomp_table
    from opgraft.runtime.launch import device_type_for

    _DYNAMO_CONTROL_FLOW = (internals.RestartAnalysis, internals.SkipFrame)
    for owner in internals.MEMBERS:
        internals.resolve(owner)
    direct_calls.install()
except Unavailable as error:
    _missing = error


class Compiled(NamedTuple):
    function: Any
    report: Report
    run: Run | None = None
    """The same work, if it is all one run of C++ kernels."""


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
    if not _missing:
        _guard_files(options or {})  # Before they are read, so that no change falls in between.
    chosen = Options.parse({"mode": mode, **(options or {})})
    compiled, report, _ = compile_graph(graph, inputs, chosen, graphs.inductor_settings(chosen))
    keep_report(report)
    return compiled


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: dict[str, Any],
    captured: bool = False,
    **arguments: Any,
) -> Compiled:
    """`captured` says that the caller records a CUDA graph. `arguments` are for `compile_fx`."""
    target = graphs.target_for(options, inputs)
    graphs.require_runner(target, options.emulate)
    inductor = partial(compile_fx, graph, inputs, **arguments)
    if _missing:
        if options.strict:
            raise _missing
        cause: Exception = _missing
    elif note := graphs.gradient_obstacle(graph) or graphs.setting_obstacle(settings):
        warn_once(note)
        report = Report(target.name, options.policy, [], [note])
        return Compiled(inductor(config_patches=settings), report)
    else:
        try:
            return _with_our_pass(graph, inputs, options, target, {**settings}, captured, inductor)
        except _DYNAMO_CONTROL_FLOW:
            raise
        except Exception as error:
            cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
            if isinstance(cause, CppCompileError):
                graphs.refuse_torch_in_a_spaced_path(cause.output)
            if options.strict:
                raise

    # Under another cache key, so that a mended machine grafts again. If this raises too, the
    # failure was not ours.
    compiled = inductor(config_patches=settings)
    warn_of_failure(cause, "a graph is left to Inductor")
    note = f"opgraft failed, so this graph is left to Inductor. {type(cause).__name__}: {cause}"
    return Compiled(compiled, Report(target.name, options.policy, [], [note]))


def _with_our_pass(
    graph: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    target: Target,
    settings: dict[str, Any],
    captured: bool,
    inductor: Callable[..., Any],
) -> Compiled:
    devices = sorted({value.device.type for value in inputs if isinstance(value, Tensor)})
    device_type = device_type_for(target.kernels, devices, options.emulate)
    cuda_graphs = captured or settings.get("triton.cudagraphs", inductor_config.triton.cudagraphs)
    would_pad = inductor_config.shape_padding and inductor_config.pattern_matcher
    if pads := target.kernels == "triton" and would_pad:
        settings["shape_padding"] = False
    context = graft_pass.context_digest(graph, inputs)
    ours = graft_pass.GraftPass(target, options, device_type, cuda_graphs, pads, context)
    theirs = inductor_config.post_grad_custom_pre_pass or ()
    passes = (*theirs, ours) if isinstance(theirs, Sequence) else (theirs, ours)
    settings["post_grad_custom_pre_pass"] = graft_pass.PassChain(passes)

    graft_pass.take_outcomes()  # A compile that failed may have left one.
    with checking_attention():
        compiled = inductor(config_patches=settings, decompositions=decomp_table())
    outcomes = graft_pass.take_outcomes()
    calls = [call for outcome in outcomes for call in outcome.calls]
    graft_pass.build_kernels(calls, any(outcome.runs.found for outcome in outcomes))
    report = merged((outcome.report for outcome in outcomes), target.name, options.policy, [])
    report.files.update(options.files)  # Inductor's cache does not hold them.
    for note in report.notes if report.found else ():
        warn_once(note)
    if report.launches and (emulated := graphs.emulation_note(target, device_type)):
        report.notes.append(emulated)
    if report.found and device_type not in devices:
        where = f"runs on {device_type}, and this graph on {' and '.join(devices)}"
        warn_once(f"The target {target.name} {where}, so it is left to Inductor.")
    return Compiled(compiled, report, outcomes[0].runs.whole if len(outcomes) == 1 else None)


class _WatchedFile:
    def __init__(self, path: Path) -> None:
        self.path = str(path)
        self._stamp, self._content = self._stamp_now(), path.read_bytes()

    def is_unchanged(self, _frame: object) -> bool:
        """It runs in every call, so it reads the file only if its date or size has moved."""
        try:
            if (stamp := self._stamp_now()) != self._stamp:
                # An empty one is being written over.
                if Path(self.path).read_bytes() not in (self._content, b""):
                    return False
                self._stamp = stamp
        except OSError:
            pass  # A compiled graph outlives its files.
        return True

    def _stamp_now(self) -> tuple[int, int, int]:
        status = os.stat(self.path)  # noqa: PTH116 (pathlib doubles the time)
        return status.st_ino, status.st_mtime_ns, status.st_size


def _guard_files(options: Mapping[str, Any]) -> None:
    """Makes Dynamo recompile once the descriptor or tuning file changes: it sees only the paths."""
    if not (context := internals.TracingContext.try_get()):
        return
    files, tuning = own_files(options.get("target", "host")), options.get("tuning")
    if isinstance(tuning, str | os.PathLike) and Path(tuning).expanduser().is_file():
        files.append(Path(tuning).expanduser().absolute())
    watched = [_WatchedFile(file) for file in files]

    def files_are_unchanged(builder: Any, _guard: Any) -> None:
        for file in watched:
            cause = f"opgraft: {file.path} has changed"
            builder.guard_manager.root.add_lambda_guard(file.is_unchanged, [cause], None)

    if watched:
        guard = internals.GlobalStateSource().make_guard(files_are_unchanged)
        context.guards_context.dynamo_guards.add(guard)


def _reset() -> None:
    """`torch.compiler.reset()` calls this."""
    forget()
    if not _missing:
        direct_calls.forget()
    # Until it is imported it has nothing to reset. If it is gone, that must not pass in silence.
    trees = internals.module_of("reset_cudagraph_trees")
    if trees in sys.modules or not importlib.util.find_spec(trees):
        internals.reset_cudagraph_trees()


# A function, not an object: transformers copies its compile config deeply.
backend.reset = _reset  # type: ignore[attr-defined]
