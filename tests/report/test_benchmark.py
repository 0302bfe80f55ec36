import json
import random

import pytest
from measurements import benchmark_of, measurement

from opgraft.report import Report
from opgraft.report.benchmark import Part
from opgraft.report.text import SCREEN_LINES, height

STEADY = [10, 10.1, 9.9, 10, 10.2, 9.8, 10]


@pytest.mark.parametrize(
    ("theirs", "outcome", "verdict"),
    [
        ([2 * ms for ms in STEADY], "faster", "2.0x faster than torch eager"),
        ([0.8 * ms for ms in STEADY], "slower", "1.25x slower than torch eager"),
        ([1.02 * ms for ms in STEADY], "within noise", "is within the noise"),
    ],
)
def test_a_difference_counts_if_it_is_steady_and_large_enough(theirs, outcome, verdict):
    result = benchmark_of(measurement(STEADY, theirs))
    assert result.outcome == outcome and verdict in str(result).splitlines()[0]
    assert result.advice == [
        "Adopt it." if outcome == "faster" else "Keep torch eager for this work as it is."
    ]


def test_uneven_rounds_decide_nothing():
    result = benchmark_of(measurement(STEADY, [15, 9, 15, 8, 15, 15, 9]))
    assert result.outcome == "within noise" and result.verdict.endswith("which is large here")
    assert result.advice[0].startswith("Measure again")


@pytest.mark.parametrize("rounds", [7, 12, 41])
def test_noise_alone_is_seldom_called_a_difference(rounds):
    draw = random.Random(0).lognormvariate

    def outcomes(factor):
        times = ([draw(0, 0.2) for _ in range(2 * rounds)] for _ in range(500))
        return [measurement(t[:rounds], [factor * x for x in t[rounds:]]).outcome for t in times]

    assert outcomes(1).count("within noise") > 480
    assert outcomes(2).count("faster") > 450


def test_no_gain_is_claimed_without_a_graft():
    result = benchmark_of(measurement(STEADY, [20] * 7, Report("h100", "profitable", [])))
    assert result.outcome == "within noise" and "nothing was grafted" in result.verdict


def test_generate_leads_and_all_fits_one_screen():
    parts = [Part("x" * 200, "grafted", 10 / 50, 1, "y" * 200)] * 25 + [
        Part("z" * 200, "op", 0.2)
    ] * 25
    generate = measurement(STEADY, [40] * 7, parts=parts, tokens=64)
    result = benchmark_of(measurement(STEADY, STEADY), generate)
    lines = str(result).splitlines()
    assert lines[0] == "opgraft: generate: 4.0x faster than torch eager"
    assert height(lines) <= SCREEN_LINES

    stored = json.loads(result.to_json())
    assert (stored["speed_up"], stored["call"]["outcome"]) == (4, "within noise")
    ours = stored["generate"]["ours"]
    assert (ours["ms"], ours["tokens_a_second"], ours["bandwidth_share"]) == (10, 6400, 0.01)
    assert ours["spread"] == pytest.approx([9.95, 10.05])
