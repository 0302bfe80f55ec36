"""`assert_equivalent` for a `torch.export` program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from opgraft.integrations.torch_export import programs
from opgraft.integrations.torch_export.programs import opened
from opgraft.pipeline.options import Options
from opgraft.report import Report
from opgraft.verify.choices import Taken
from opgraft.verify.torch import site_checks
from opgraft.verify.torch.outputs import check_outputs
from opgraft.verify.torch.runs import ModelUnderTest, Observed, Recorder
from opgraft.verify.verdict import Expectation, warn_of


def check(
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
