"""`assert_equivalent` for a module, a function or a `torch.export` program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from opgraft.hosts.fx.internals import compile_fx, inductor_config, uncompiled
from opgraft.integrations.torch_compile import backend, graphs
from opgraft.integrations.torch_export import programs
from opgraft.integrations.torch_export.programs import opened
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.targets.detect import resolve_target
from opgraft.verify.choices import Taken
from opgraft.verify.torch import site_checks
from opgraft.verify.torch.outputs import check_outputs
from opgraft.verify.torch.runs import ModelUnderTest, Observed, Recorder
from opgraft.verify.verdict import Expectation, warn_of


def check(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dynamic: bool,
    expected: Expectation,
) -> Report:
    # Raised from inside Dynamo, an error would lose its type.
    graphs.inductor_settings(options)
    graphs.require_runner(named := resolve_target(options.target, []), options.emulate)
    graphs.refuse_meta(model, inputs)
    subject, taken, reports = ModelUnderTest(uncompiled(model), inputs, kwargs), list[Taken](), []

    def compiled_by(compiler: Callable[..., Any]) -> Observed:
        with inductor_config.patch(fallback_random=True):
            return subject.observe(
                partial(graphs.call_once, model, backend=compiler, dynamic=dynamic)
            )

    def recording(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        compiled = backend.backend(graph, examples, options=options.given)
        reports.append(backend.reports()[-1])

        def run(*arguments: Any) -> Any:
            with Recorder(taken):
                return compiled(*arguments)

        return run

    original = subject.eagerly()
    with site_checks.watching() as unchecked:
        ours = compiled_by(recording)
    target = next((report.target for report in reports if report.fused), named.name)
    expected.check(report := merged(reports, target, options.policy, []))

    plain = partial(compiled_by, lambda graph, examples: compile_fx(graph, examples))
    warn_of(check_outputs(subject, ours, original, taken, plain) + unchecked)
    return report


def check_program(
    source: object,
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    expected: Expectation,
) -> Report:
    program = opened(source)
    if not (inputs or kwargs):
        inputs, kwargs = programs.example_of(program)
    subject, taken = ModelUnderTest(program.module(), inputs, kwargs), list[Taken]()

    def run(other: ExportedProgram, taken: list[Taken]) -> Observed:
        def invoke(inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            with Recorder(taken):
                return module(*inputs, **kwargs)

        module = other.module()
        return subject.observe(invoke)

    with site_checks.watching() as unchecked:
        rewritten, report = programs.grafted(program, options)
        expected.check(report)
        original, ours = subject.eagerly(), run(rewritten, taken)
    plain = partial(run, program, [])
    warn_of(check_outputs(subject, ours, original, taken, plain) + unchecked)
    return report
