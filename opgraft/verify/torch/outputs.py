"""Judges what a torch model returns and writes, once each of its sites has passed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opgraft.verify.choices import Choices, ForcedChoices, Taken
from opgraft.verify.compare import (
    OUTPUTS,
    UNSTABLE,
    Comparison,
    are_plain,
    blind_spots,
    compare,
    distance,
)
from opgraft.verify.torch.runs import ModelUnderTest, Observed
from opgraft.verify.verdict import CannotJudge, NotEquivalent


def check_outputs(
    subject: ModelUnderTest,
    ours: Observed,
    original: Observed,
    taken: Sequence[Taken],
    without_grafts: Callable[[], Observed],
) -> list[str]:
    """Returns its caveats. `without_grafts` tells our differences from the host's own."""
    followed, comparisons, ties = _followed(subject, ours, original, taken)
    if not comparisons:
        raise ValueError("the model returns and writes no tensor that could be compared")
    faults = [comparison for comparison in comparisons if comparison.fault]
    caveats = blind_spots(comparisons)
    if (faults or caveats) and not _repeats(subject.eagerly(), original):
        raise ValueError(
            "the model gives other results each time that it is called, through state that cannot "
            'be put back. To check its sites alone, compile it with options={"verify": True}'
        )
    if faults or ours.orders != original.orders:
        caveats += _blame(ours, followed, without_grafts(), faults, ties)
    if all(c.nothing_finite for c in comparisons) and are_plain(subject.before.values()):
        raise CannotJudge("we cannot judge: the inputs are finite, and no element of an output is")
    return caveats


def _followed(
    subject: ModelUnderTest, ours: Observed, original: Observed, taken: Sequence[Taken]
) -> tuple[Observed, list[Comparison], list[str]]:
    """With the original on our side of each near tie. Also gives those that could not be seen."""
    own = subject.choices
    exact = _in_float64(subject, wide := Choices(like=own))
    comparisons = _compared(ours, original, exact, subject)
    if not own.calls or not (taken or any(c.fault for c in comparisons)):
        return original, comparisons, []
    forced = ForcedChoices(own, wide, taken, [*ours.outputs.values(), *ours.state.values()])
    followed = subject.eagerly(choices=forced)
    if forced.swaps:
        exact = _in_float64(subject, wide := Choices(like=forced))
    comparisons = forced.wrong_scores(wide) + _compared(ours, followed, exact, subject)
    if forced.unseen and any(c.fault for c in comparisons):
        # With its own choices, the float64 run shows how much a tie matters.
        loose = _compared(ours, original, _in_float64(subject, None), subject)
        return original, forced.wrong_scores(wide) + loose, forced.unseen
    return followed, comparisons, []


def _in_float64(subject: ModelUnderTest, choices: Choices | None) -> Observed:
    try:
        return subject.eagerly(in_float64=True, choices=choices)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ValueError(
            f"every site is right, but the outputs have no yardstick: in float64 the model raises "
            f'"{error}". To check the sites alone, compile it with options={{"verify": True}}'
        ) from error


def _repeats(again: Observed, original: Observed) -> bool:
    return again.outputs.keys() == original.outputs.keys() and all(
        distance(again.outputs[name], first) <= UNSTABLE for name, first in original.outputs.items()
    )


def _is_near(one: Observed, other: Observed, fault: Comparison) -> bool:
    """Whether the two are only as far apart in the faulty tensor as rounding puts them."""
    first, second = ((run.outputs | run.state).get(fault.name) for run in (one, other))
    if first is None or second is None or first.dtype != second.dtype:
        return False
    return distance(first, second) <= OUTPUTS.multiple * fault.own_error + OUTPUTS.floor


def _blame(
    ours: Observed,
    original: Observed,
    plain: Observed,
    faults: Sequence[Comparison],
    ties: Sequence[str],
) -> list[str]:
    """Raises, except for the small differences that Inductor makes without us too."""
    theirs = [fault for fault in faults if _is_near(ours, plain, fault)]
    theirs = [fault for fault in theirs if not _is_near(plain, original, fault)]
    lines = [
        f"{fault.name} is wrong{', with Inductor alone too' * (fault in theirs)}: {fault.fault}"
        for fault in faults
        if fault not in theirs or not 0 < fault.error <= UNSTABLE
    ]
    lines += [
        f"{name} has its axes in memory as {order}, and the original as {original.orders[name]}"
        for name, order in ours.orders.items()
        if order not in (original.orders.get(name, order), plain.orders.get(name))
    ]
    if lines:
        hint = "Each grafted site was right on its own inputs, so the cause lies between them."
        if ties and faults:
            hint += (
                f" We cannot judge that: rounding may have decided a near tie in {ties[0]}, inside "
                "Inductor's kernels. Return its result too, or check the sites alone with "
                'options={"verify": True}.'
            )
        raise (CannotJudge if ties and faults else NotEquivalent)("\n".join([*lines, hint]))
    return [f"Inductor alone moves {c.name} from eager's as far: {c.fault}" for c in theirs]


def _compared(
    ours: Observed, original: Observed, exact: Observed, subject: ModelUnderTest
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
