"""What a benchmark measured, what follows from that, and its text."""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from opgraft.common.messages import as_json, duration, figure, scaled
from opgraft.report import text
from opgraft.report.report import Report, written

Outcome = Literal["faster", "slower", "within noise"]
_CONFIDENCE = 0.98
_LEAST_DIFFERENCE = 1.03
"""Two builds of one model differ by this much in every round, by where their weights lie."""
_MOST_PARTS, _LARGE_DIFFERENCE = 10, 1.1
_FOR_THE_PROMPT = 'The prompt takes longest. Add model.compile(backend="opgraft", dynamic=True).'


class Part(msgspec.Struct, frozen=True):
    """A share of a contender's time, from a profile."""

    name: str
    """A grafted site's pattern, or an op of torch's or onnxruntime's."""
    kind: Literal["grafted", "op", "rest"]
    """`rest` is the time in no op: Python, dispatch, and a GPU's idle time."""
    ms: float
    """In one call of the model."""
    calls: float = 0
    """How often it ran in one call. On a GPU each kernel counts."""
    place: str = ""
    """The module paths of a grafted site."""


class Timing(msgspec.Struct, frozen=True):
    """One contender's times."""

    name: str
    """Such as `opgraft`, `torch eager` or `onnxruntime`."""
    rounds_ms: list[float]
    """The time of a call in each round."""
    bytes_read: int
    """The least that a call reads from memory, counted from shapes. 0 if that is not known."""
    parts: list[Part] = []
    """Where the time goes, the longest first. Only opgraft and its fastest peer have them."""

    @property
    def ms(self) -> float:
        """The median."""
        return statistics.median(self.rounds_ms)

    @property
    def spread(self) -> tuple[float, float]:
        """The quartiles: half of the rounds lie between them."""
        low, _, high = statistics.quantiles(self.rounds_ms, method="inclusive")
        return low, high

    @property
    def gb_s(self) -> float:
        """`bytes_read` over the median time."""
        return self.bytes_read / self.ms / 1e6

    def largest_parts(self, most: int) -> list[Part]:
        """At most so many. The last then stands for all others."""
        if len(self.parts) <= most:
            return self.parts
        kept, rest = self.parts[: most - 1], self.parts[most - 1 :]
        return [*kept, Part(f"{len(rest)} smaller parts", "rest", sum(part.ms for part in rest))]


class Measurement(msgspec.Struct, frozen=True):
    """One piece of work, timed with opgraft and without."""

    work: str
    """What was timed."""
    ours: Timing
    """With opgraft."""
    peers: list[Timing]
    """Each way of running it without opgraft."""
    report: Report
    """What was grafted."""
    check: str
    """What the comparison of the results showed."""
    tokens: int = 0
    """How many a call of `generate` made, in all rows."""

    @property
    def baseline(self) -> Timing:
        """The fastest peer."""
        return min(self.peers, key=lambda peer: peer.ms)

    @property
    def speed_up(self) -> float:
        """The baseline's time over ours."""
        return self.baseline.ms / self.ours.ms

    @property
    def outcome(self) -> Outcome:
        """`faster` or `slower` only if nearly all rounds show that, by more than 3%."""
        pairs = zip(self.baseline.rounds_ms, self.ours.rounds_ms, strict=True)
        low, high = _bounds_of_median([theirs / ours for theirs, ours in pairs])
        if low > 1 and self.speed_up > _LEAST_DIFFERENCE and self.report.fused:
            return "faster"
        return "slower" if high < 1 and self.speed_up < 1 / _LEAST_DIFFERENCE else "within noise"

    @property
    def is_unsteady(self) -> bool:
        """Whether the medians are far apart, and the rounds too uneven to confirm that."""
        is_far = max(self.speed_up, 1 / self.speed_up) > _LARGE_DIFFERENCE
        return is_far and self.outcome == "within noise" and bool(self.report.fused)

    @property
    def verdict(self) -> str:
        """The outcome in words."""
        if self.outcome == "within noise":
            large = ", which is large here" * self.is_unsteady
            return f"the difference from {self.baseline.name} is within the noise{large}"
        factor = max(self.speed_up, 1 / self.speed_up)
        return f"{factor:.{2 if factor < 2 else 1}f}x {self.outcome} than {self.baseline.name}"

    def tokens_a_second(self, timing: Timing | None = None) -> float:
        """Over a whole call of `generate`, its prompt included. By default ours."""
        return self.tokens / (timing or self.ours).ms * 1e3


class Benchmark(msgspec.Struct, frozen=True):
    """Whether opgraft makes a model faster here. Printed, it fits one screen."""

    device: str
    """What it ran on."""
    bandwidth_gb_s: float
    """The rate at which that device was measured to read its memory."""
    call: Measurement
    """One call on the inputs that were given."""
    generate: Measurement | None = None
    """For a transformers model, `generate` from those inputs."""
    adoption: str = ""
    """The line that gets the gain."""
    format: Literal[1] = 1

    @property
    def measurements(self) -> list[Measurement]:
        """That of `generate` comes first, and decides the verdict."""
        return [*filter(None, (self.generate, self.call))]

    @property
    def speed_up(self) -> float:
        """That of the first measurement."""
        return self.measurements[0].speed_up

    @property
    def outcome(self) -> Outcome:
        """That of the first measurement."""
        return self.measurements[0].outcome

    @property
    def verdict(self) -> str:
        """The first line."""
        first = self.measurements[0]
        subject = "generate: " if first is self.generate else ""
        return subject + first.verdict + ", and nothing was grafted" * (not first.report.fused)

    @property
    def advice(self) -> list[str]:
        """The one or two things to do next."""
        first = self.measurements[0]
        changes = text.changes_of(first.report)
        if first.is_unsteady:
            return ["Measure again, with a larger budget or on a quieter machine."]
        if first is self.generate and not first.report.graphs:
            return ["Remove that cause, and measure again."]
        in_torch = sum(part.ms for part in first.ours.parts if part.kind == "op")
        if (
            first is self.generate
            and 2 * in_torch > first.ours.ms
            and self.call.outcome == "faster"
        ):
            changes.insert(0, _FOR_THE_PROMPT)
        keeping = f"Keep {first.baseline.name} for this work as it is."
        return [self.adoption if first.outcome == "faster" else keeping, *changes][:2]

    def bandwidth_share(self, timing: Timing) -> float:
        """Its rate over the device's. It can pass 1 for a model that fits in a cache."""
        return timing.gb_s / self.bandwidth_gb_s

    def to_json(self) -> str:
        """All members, with the medians, spreads, shares and outcomes that follow from them."""

        def of_timing(timing: Timing, whole: Measurement) -> dict[str, Any]:
            derived = {"ms": timing.ms, "spread": timing.spread}
            derived["bandwidth_share"] = self.bandwidth_share(timing)
            derived |= {"tokens_a_second": whole.tokens_a_second(timing)} if whole.tokens else {}
            return msgspec.structs.asdict(timing) | derived

        def of_measurement(one: Measurement) -> dict[str, Any]:
            fields = {
                "outcome": one.outcome,
                "speed_up": one.speed_up,
                "baseline": one.baseline.name,
            }
            fields |= msgspec.structs.asdict(replace(one, report=one.report.without_ir()))
            peers = [of_timing(peer, one) for peer in one.peers]
            return fields | {"ours": of_timing(one.ours, one), "peers": peers}

        fields = {"outcome": self.outcome, "speed_up": self.speed_up} | msgspec.structs.asdict(self)
        generate = self.generate and of_measurement(self.generate)
        return as_json(fields | {"call": of_measurement(self.call), "generate": generate})

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One page that needs no other file and no network. With a `path` it is also written."""
        from opgraft.report.page import benchmark_page_of

        return written(benchmark_page_of(self), path, self.call.report.files)

    def _repr_html_(self) -> str:
        from opgraft.report.page import framed

        return framed(self.to_html())

    def __str__(self) -> str:
        first, *others = self.measurements
        rate = scaled(float(f"{self.bandwidth_gb_s:.2g}") * 1e9, "B/s")
        head = [f"opgraft: {self.verdict}", f"Measured on {self.device}, which reads {rate}."]
        if not first.report.fused:
            cause = [*first.report.notes, f"{text.why_nothing(first.report)}."][0]
            head.append(f"Why nothing: {cause}")
        head += ["", f"{first.work}. {first.check}", *self._table(first), ""]
        tail = [
            line
            for other in others
            for line in (
                "",
                f"{other.work}: {other.verdict}. {other.check}",
                *self._table(other)[1:],
            )
        ]
        tail += text.next_steps(self.advice)
        room = text.SCREEN_LINES - text.height([*head, *tail]) - 1
        parts = _part_lines(first.ours, min(max(room, 3), _MOST_PARTS))
        return text.joined([*head, "Where the time goes with opgraft:", *parts, *tail])

    def _table(self, one: Measurement) -> list[str]:
        rows = [
            ["", "median", "middle half", "read", "of bandwidth", "tokens/s" * bool(one.tokens)]
        ]
        for timing in (*one.peers, one.ours):
            times = duration(timing.ms), " to ".join(map(duration, timing.spread))
            read = scaled(timing.bytes_read, "B"), f"{self.bandwidth_share(timing):.0%}"
            read = read if timing.bytes_read else ("", "")
            rate = figure(one.tokens_a_second(timing)) if one.tokens else ""
            rows.append([timing.name, *times, *read, rate])
        return ["  {:19}{:>9}{:>21}{:>10}{:>14}{:>10}".format(*row).rstrip() for row in rows]


def _part_lines(timing: Timing, most: int) -> Iterator[str]:
    for part in timing.largest_parts(most):
        name = f"grafted {part.name}"[:40] if part.kind == "grafted" else part.name[:60]
        place = f" at {text.shortened(part.place, 74 - len(name))}" if part.place else ""
        yield f"  {part.ms / timing.ms:4.0%}{duration(part.ms):>10}  {name}{place}"


def _bounds_of_median(values: list[float]) -> tuple[float, float]:
    """By the sign test, which assumes nothing of how times are distributed."""
    ordered, count, dropped = sorted(values), len(values), 0
    while 2 * sum(math.comb(count, k) for k in range(dropped + 2)) <= (1 - _CONFIDENCE) * 2**count:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]
