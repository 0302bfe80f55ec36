"""What a run of the tuner found."""

from __future__ import annotations

from typing import Literal

import msgspec

from opgraft.common.messages import as_json, counted
from opgraft.lowering.tuning.file import Entry


class TunedSite(msgspec.Struct, frozen=True):
    """It stands for all sites of the model that have its problem."""

    location: str
    problem: str
    count: int
    entry: Entry
    timed: int
    """How many candidates were timed, the rule's among them."""
    exhausted: bool
    """Whether that was all of them."""

    def __str__(self) -> str:
        entry, pattern = self.entry, self.entry.problem.pattern
        original = f"{entry.original_us:.4g} us" if entry.original_us else "does not run"
        times = f"untuned {entry.untuned_us:.4g} us, tuned {entry.tuned_us:.4g} us"
        tried = f"{'all ' * self.exhausted}{counted(self.timed, 'candidate')}"
        winner = "opgraft" if entry.faster == "opgraft" else "the original"
        return (
            f"{self.count} x {pattern} at {self.location}\n    {self.problem}\n"
            f"    {winner} is faster: original {original}, {times}\n"
            f"    best of {tried}: {entry.choice}"
        )


class TuningReport(msgspec.Struct, frozen=True):
    """What `tune` measured."""

    output: str
    """The tuning file."""
    seconds: float
    """How long it took."""
    sites: list[TunedSite]
    """One for each distinct problem, with its times."""
    notes: list[str]
    format: Literal[1] = 1

    def to_json(self) -> str:
        return as_json(self)

    def __str__(self) -> str:
        count = counted(len(self.sites), "problem")
        head = f"opgraft: tuned {count} in {self.seconds:.0f} s, into {self.output}"
        return "\n\n".join(["\n".join([head, *self.notes]), *map(str, self.sites)])
