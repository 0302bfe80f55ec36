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
    ("ms", "expected"), [(15, [10, 3, 2]), (12, [10, 2]), (9, [9, 0]), (4.5, [4.5, 0])]
)
def test_parts_add_up_to_the_time_without_a_profiler(ms, expected):
    spans = [Span("mm", 10), Span("view", 1), Span("view", 1)] * 2
    assert [part.ms for part in parts_of(spans, 2, ms, GRAFTED)] == pytest.approx(expected)
