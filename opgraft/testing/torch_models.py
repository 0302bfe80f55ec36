"""`assert_equivalent` for a module or a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx

from opgraft.equivalence.compare import (
    OUTPUTS,
    UNSTEADY,
    Comparison,
    blind_spots,
    compare,
    distance,
)
from opgraft.equivalence.errors import NotEquivalent
from opgraft.equivalence.experts import Choices
from opgraft.options import Options
from opgraft.report import Report, merged
from opgraft.runtime import backend
from opgraft.runtime.call_once import call_once, refuse_meta, uncompiled
from opgraft.runtime.detect import resolve_target
from opgraft.runtime.extras import Unavailable
from opgraft.runtime.graphs import inductor_settings, require_runner
from opgraft.testing.expectations import Expectation, warn_of
from opgraft.testing.torch_runs import Observed, Recorder, Subject


def check(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    dynamic: bool,
    expected: Expectation,
) -> Report:
    # Raised from inside Dynamo, an error would lose its type.
    inductor_settings(options)
    require_runner(named := resolve_target(options.target, []), options.emulate)
    refuse_meta(model, inputs)
    subject, choices, reports = Subject(uncompiled(model), inputs, kwargs), Choices(), []

    def compiled_by(compiler: Callable[..., Any]) -> Observed:
        with config.patch(fallback_random=True):
            return subject.observe(partial(call_once, model, backend=compiler, dynamic=dynamic))

    def recording(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        compiled = backend.backend(graph, examples, options=vars(options))
        reports.append(backend.reports()[-1])

        def run(*arguments: Any) -> Any:
            with Recorder(choices):
                return compiled(*arguments)

        return run

    original = subject.eagerly()
    try:
        ours = compiled_by(recording)
    except BackendCompilerFailed as error:
        if isinstance(error.inner_exception, Unavailable):
            raise error.inner_exception from None
        raise
    target = next((report.target for report in reports if report.fused), named.name)
    expected.check(report := merged(reports, target, options.policy, []))

    if choices.calls:
        original = subject.eagerly(choices=choices)
    try:
        exact = subject.eagerly(in_float64=True, choices=choices)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ValueError(
            f"every site is right, but the outputs have no yardstick: in float64 the model raises "
            f'"{error}". To check the sites alone, compile it with options={{"verify": True}}'
        ) from error
    comparisons = choices.wrong_scores(original.scores, exact.scores)
    comparisons += _compared(ours, original, exact, subject)
    if not comparisons:
        raise ValueError("the model returns and writes no tensor that could be compared")
    faults = [comparison for comparison in comparisons if comparison.fault]
    doubts = blind_spots(comparisons)
    if (faults or doubts) and not _repeats(subject.eagerly(choices=choices), original):
        raise ValueError(
            "the model gives other results each time that it is called, through state that cannot "
            'be put back. To check its sites alone, compile it with options={"verify": True}'
        )
    if faults or ours.orders != original.orders:
        plain = compiled_by(lambda graph, examples: compile_fx(graph, examples))
        _blame(ours, original, plain, faults)
    warn_of(doubts)
    return report


def _repeats(again: Observed, original: Observed) -> bool:
    return again.outputs.keys() == original.outputs.keys() and all(
        distance(again.outputs[name], first) <= UNSTEADY for name, first in original.outputs.items()
    )


def _is_near(one: Observed, other: Observed, fault: Comparison) -> bool:
    """Whether the two are only as far apart in the faulty tensor as rounding puts them."""
    first, second = ((run.outputs | run.state).get(fault.name) for run in (one, other))
    if first is None or second is None or first.dtype != second.dtype:
        return False
    return distance(first, second) <= OUTPUTS.multiple * fault.own_error + OUTPUTS.floor


def _blame(
    ours: Observed, original: Observed, plain: Observed, faults: Sequence[Comparison]
) -> None:
    """Raises, except for the small differences that Inductor makes without us too."""
    theirs = [fault for fault in faults if _is_near(ours, plain, fault)]
    theirs = [fault for fault in theirs if not _is_near(plain, original, fault)]
    lines = [
        f"{fault.name} is wrong{', with Inductor alone too' * (fault in theirs)}: {fault.fault}"
        for fault in faults
        if fault not in theirs or not 0 < fault.error <= UNSTEADY
    ]
    lines += [
        f"{name} has its axes in memory as {order}, and the original as {original.orders[name]}"
        for name, order in ours.orders.items()
        if order not in (original.orders.get(name, order), plain.orders.get(name))
    ]
    if lines:
        hint = "Each grafted site was right on its own inputs, so the cause lies between them."
        if original.pick:
            hint += (
                f" Rounding may have decided a near tie in `{original.pick}`. Ties are followed "
                'only in `topk`, and options={"verify": True} checks the sites alone.'
            )
        raise NotEquivalent("\n".join([*lines, hint]))
    warn_of(f"Inductor alone moves {c.name} from eager's as far: {c.fault}" for c in theirs)


def _compared(
    ours: Observed, original: Observed, exact: Observed, subject: Subject
) -> list[Comparison]:
    if odd := sorted({*ours.outputs, *ours.state} ^ {*original.outputs, *original.state}):
        raise NotEquivalent(f"only one of the two gives {odd[0]}")
    comparisons = [
        compare(name, ours.outputs[name], theirs, exact.outputs.get(name, theirs), OUTPUTS)
        for name, theirs in original.outputs.items()
    ]
    for name, theirs in original.state.items():
        if name not in subject.before or theirs.tobytes() != subject.before[name].tobytes():
            comparisons.append(
                compare(name, ours.state[name], theirs, exact.state.get(name, theirs), OUTPUTS)
            )
        elif theirs.tobytes() != ours.state[name].tobytes():
            comparisons.append(Comparison(name, "", "it was written to, which the original is not"))
    return comparisons
