"""Judges what a torch model returns and writes, once each of its sites has passed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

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
from opgraft.testing.torch_runs import Observed, Subject


def check_outputs(
    subject: Subject,
    ours: Observed,
    original: Observed,
    choices: Choices,
    without_grafts: Callable[[], Observed],
) -> list[str]:
    """Returns its doubts. `without_grafts` tells our differences from the host's own."""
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
        doubts += _blame(ours, original, without_grafts(), faults)
    return doubts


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
) -> list[str]:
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
    return [f"Inductor alone moves {c.name} from eager's as far: {c.fault}" for c in theirs]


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
