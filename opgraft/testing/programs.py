"""`assert_equivalent` for a `torch.export` program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from opgraft.equivalence.experts import Choices
from opgraft.options import Options
from opgraft.report import Report
from opgraft.runtime import programs
from opgraft.runtime.program_files import opened
from opgraft.testing.expectations import Expectation, warn_of
from opgraft.testing.torch_outputs import check_outputs
from opgraft.testing.torch_runs import Observed, Recorder, Subject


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
    rewritten, report = programs.grafted(program, options)
    expected.check(report)
    subject, choices = Subject(program.module(), inputs, kwargs), Choices()

    def run(other: ExportedProgram, choices: Choices) -> Observed:
        def invoke(inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            with Recorder(choices):
                return module(*inputs, **kwargs)

        module = other.module()
        return subject.observe(invoke)

    original = subject.eagerly()
    plain = partial(run, program, Choices())
    warn_of(check_outputs(subject, run(rewritten, choices), original, choices, plain))
    return report
