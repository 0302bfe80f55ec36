"""What a check expects and has shown, and how a failed one reaches the user."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from opgraft.common.messages import as_json, counted, escaped
from opgraft.ir.fused import site_patterns
from opgraft.pipeline.options import require_known
from opgraft.report import Report
from opgraft.verify.compare import Comparison

_HEADINGS = ("output", "type", "largest difference", "error", "original's error", "")
_MOST_CAUSES = 5


class Verdict(msgspec.Struct, frozen=True):
    """Whether two ONNX files agree. It is true only if they do."""

    inputs: dict[str, str]
    """The type of each, and where its values came from."""
    outputs: list[Comparison]
    sites: int = 0
    """How many grafted nodes were checked on the inputs that they received."""
    wrong_site: str | None = None
    divergence: str | None = None
    """The first inner value that differs, on the way to a wrong output."""
    notes: list[str] = []
    format: Literal[1] = 1
    blind_spots: list[str] = []
    """Each reason why a fault could not have shown."""

    @property
    def outcome(self) -> Literal["agree", "differ", "cannot judge"]:
        """The answer."""
        if self.wrong_site or any(output.fault for output in self.outputs):
            return "differ"
        return "cannot judge" if self.blind_spots else "agree"

    @property
    def equivalent(self) -> bool:
        return self.outcome == "agree"

    def __bool__(self) -> bool:
        return self.equivalent

    @property
    def summary(self) -> str:
        if self.outcome == "differ":
            return "the models differ."
        if self.outcome == "cannot judge":
            return "we cannot judge: a fault could not have shown. Try other --inputs or --dim."
        nodes = counted(self.sites, "grafted node")
        sites = f", in {nodes} and" if self.sites else ""
        return f"the models agree up to rounding{sites} in every output."

    def to_json(self) -> str:
        fields = {"equivalent": self.equivalent, "outcome": self.outcome}
        return as_json(fields | msgspec.structs.asdict(self))

    def __str__(self) -> str:
        faults = [f"{output.name}: {output.fault}" for output in self.outputs if output.fault]
        causes = self.blind_spots[:_MOST_CAUSES]
        if more := len(self.blind_spots) - len(causes):
            causes.append(f"And {more} more, which --json lists.")
        findings = [self.wrong_site, self.divergence, *faults[:1], *self.notes, *causes]
        lines = (line for finding in findings if finding for line in finding.split("\n"))
        parts = (
            _table([("input", "type and values"), *_folded(self.inputs)]) if self.inputs else "",
            _table([_HEADINGS, *map(_row, self.outputs)]),
            "\n".join(map(escaped, lines)),
            self.summary[0].upper() + self.summary[1:],
        )
        return "\n\n".join(filter(None, parts))


def _folded(inputs: dict[str, str]) -> Iterator[tuple[str, str]]:
    """A cache has two alike inputs for each layer."""
    for text, group in itertools.groupby(inputs, inputs.__getitem__):
        names = list(group)
        many = [f"{names[0]} and {len(names) - 1} more"]
        yield from ((name, text) for name in (many if len(names) > 3 else names))


def _row(output: Comparison) -> tuple[str, ...]:
    numbers = (output.largest_difference, output.error, output.own_error)
    measured = not output.fault or any(numbers)
    cells = (f"{number:.2g}" if measured else "-" for number in numbers)
    status = "DIFFERS" if output.fault else "CANNOT JUDGE" if output.doubt else "ok"
    return (output.name, output.type, *cells, status)


def _table(rows: list[tuple[str, ...]]) -> str:
    rows = [tuple(map(escaped, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class NotEquivalent(AssertionError):
    """Two computations differ by more than rounding, or not all that was expected is grafted."""


class CannotJudge(NotEquivalent):
    """No difference showed, and one could have gone unseen. The message says why."""


class Reproducer(NamedTuple):
    """One site as a case that needs no model."""

    files: dict[Path, bytes]
    command: str


Reproduce = Callable[[Path], Reproducer]
"""It takes the folder that the files are to go into."""


class WrongSite(NotEquivalent):
    """A grafted call whose result differs from that of the nodes that it replaced."""

    def __init__(self, site: str, others: Sequence[str], fault: str, reproduce: Reproduce) -> None:
        launch = f"\n  The same launch computes: {'; '.join(others)}" if others else ""
        super().__init__(f"wrong result from {site}: {fault}{launch}")
        self.reproduce = reproduce

    def __reduce__(self) -> tuple[type[NotEquivalent], tuple[str]]:
        """For a pool of processes. The site's tensors stay behind."""
        return NotEquivalent, (str(self),)


class Expectation:
    """A check of a model in which nothing was grafted proves nothing."""

    def __init__(self, counts: Mapping[str, int]) -> None:
        if not isinstance(counts, Mapping) or not all(type(n) is int for n in counts.values()):
            raise ValueError(f'expect is {counts!r}: give counts by pattern, as in {{"rope": 4}}')
        require_known("pattern", counts, site_patterns())
        self.counts = counts

    def check(self, report: Report) -> None:
        """Expecting a count of 0 is the way to say that nothing need be grafted."""
        fused = report.fused
        wrong = [
            f"expected {count} {pattern}, and {fused[pattern]} grafted"
            for pattern, count in self.counts.items()
            if fused[pattern] != count
        ]
        if wrong or not (fused or self.counts):
            raise NotEquivalent(f"{'; '.join(wrong) or 'nothing was grafted'}\n{report}")


def warn_of(blind_spots: Iterable[str], stacklevel: int = 4) -> None:
    for blind_spot in blind_spots:
        warnings.warn(f"opgraft: {blind_spot}", stacklevel=stacklevel)
