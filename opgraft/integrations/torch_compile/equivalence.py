"""Compiles a module or a function with a check at each site, and judges one call of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opgraft.hosts.fx.internals import compile_fx, inductor_config, uncompiled
from opgraft.integrations.torch_compile import backend, graphs
from opgraft.pipeline.options import Options
from opgraft.report import Report, merged
from opgraft.targets.detect import resolve_target
from opgraft.verify.choices import Taken
from opgraft.verify.torch import site_checks
from opgraft.verify.torch.outputs import check_outputs
from opgraft.verify.torch.runs import ModelUnderTest, Observed, Recorder


def check(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dynamic: bool,
    expect: Callable[[Report], object],
) -> tuple[Report, list[str], list[str]]:
    """Also gives the caveats of its outputs and of its sites. `expect` sees the report first."""
    # Raised from inside Dynamo, an error would lose its type.
    graphs.inductor_settings(options)
    graphs.require_runner(named := resolve_target(options.target, []), options.emulate)
    graphs.refuse_bad_call(model, inputs)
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
    expect(report := merged(reports, target, options.policy, []))

    plain = partial(compiled_by, lambda graph, examples: compile_fx(graph, examples))
    return report, check_outputs(subject, ours, original, taken, plain), unchecked
