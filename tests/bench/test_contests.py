import pytest
from measurements import GRAFTED

from opgraft.bench import contests
from opgraft.bench.contests import Contender, Contest, Span, parts_of


def test_contenders_take_turns_in_every_order(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(contests.time, "perf_counter", lambda: clock[0])

    def contender(name, seconds):
        def run():
            order.append(name)
            clock[0] += seconds

        return Contender(name, run, 0, list)

    contest = Contest("", contender("a", 1), [contender("b", 4), contender("c", 3)], GRAFTED, "")
    measured = contests.timed(contest, budget=0)
    assert "".join(order[9:]) == "abc bca cab abc bca cab abc".replace(" ", "")
    assert (measured.baseline.name, measured.speed_up, measured.ours.ms) == ("c", 3, 1000)
    assert len(contests.timed(contest, budget=100).ours.rounds_ms) == 13


@pytest.mark.parametrize(
    ("ms", "expected"), [(15, [10, 3, 2]), (12, [10, 2]), (9, [9, 0]), (1, [1, 0])]
)
def test_parts_add_up_to_the_time_without_a_profiler(ms, expected):
    spans = [Span("mm", 0.01), Span("view", 0.001), Span("view", 0.001)] * 2
    parts = parts_of(spans, 2, ms / 1e3, GRAFTED)
    assert [part.ms * 1e3 for part in parts if part.ms > 1e-12] == pytest.approx(
        [*filter(None, expected)]
    )


def test_a_disturbed_profile_keeps_its_proportions():
    parts = parts_of([Span("mm", 90), Span("add", 10)], 1, 10, GRAFTED)
    assert [part.ms for part in parts] == pytest.approx([9, 1], abs=0.01)
