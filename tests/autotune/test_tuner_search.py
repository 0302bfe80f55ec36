"""The tuner's decisions, on a bench whose times and clock are made up."""

import contextlib
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from opgraft.autotune import run, search
from opgraft.autotune.sites import Reference, Site
from opgraft.lowering.planners import plan_by_rule
from opgraft.lowering.tuning.file import load_tuning
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.pipeline.planning import LoneFacts, lone_op
from opgraft.targets.catalog import load_target

RIGHT = np.linspace(1, 2, 512, dtype=np.float32).reshape(-1, 8)


class Bench:
    """Building a candidate takes one second."""

    device, builders, references = "none", 1, (Reference(RIGHT, RIGHT.astype(float)),)

    def __init__(self, clock, microseconds, original=100, is_wrong=lambda variant: False):
        self.clock, self.microseconds = clock, microseconds
        self.original, self.is_wrong = original, is_wrong

    def build(self, variant):
        self.clock.now += 1
        if variant.params.get("stages") == 6:
            raise RuntimeError("out of shared memory")

    def results(self, variant):
        return [RIGHT * np.float32(1.01 if self.is_wrong(variant) else 1)]

    def timer(self, variant):
        return lambda: self.microseconds(variant) / 1e6

    def host_timer(self, variant):
        return self.timer(variant) if variant else lambda: self.original / 1e6


@pytest.fixture
def clock():
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    with mock.patch.object(run, "time", clock), mock.patch.object(search, "time", clock):
        yield clock


def site_on(bench, outputs=4096):
    op, target = (
        lone_op("linear", dict(tokens=2, in_features=4096, out_features=outputs)),
        load_target("h100"),
    )
    problem = problem_of(op, target, Options(), LoneFacts(True))
    ruled = plan_by_rule("linear", problem, target)
    return Site(
        op, problem, ruled, 2, target, True, "here", lambda copies: contextlib.nullcontext(bench)
    )


def bowl(variant):
    """Its floor is on another kernel than the rule's."""
    if variant.kernel != "matrix_units":
        return 20
    return 10 + abs(math.log2(variant.tile[1] / 64)) + abs(math.log2(variant.params["depth"] / 128))


def tune(tmp_path, sites, budget):
    return run.run(lambda options: sites, Options(), tmp_path / "tuning.json", budget)


def test_it_walks_to_the_fastest_candidate_within_its_budget(tmp_path, clock):
    (site,) = tune(tmp_path, [site_on(Bench(clock, bowl))], budget=100).sites
    entry = site.entry
    assert (entry.faster, entry.tuned_us, entry.untuned_us, entry.original_us) == (
        "opgraft",
        10,
        20,
        100,
    )
    assert (entry.choice.kernel, entry.choice.knobs["tile_channels"]) == ("matrix_units", 64)
    assert clock.now <= 100 and not site.exhausted


def test_a_wrong_candidate_never_wins(tmp_path, clock):
    bench = Bench(clock, bowl, is_wrong=lambda variant: variant.kernel == "matrix_units")
    with pytest.warns(UserWarning, match="were wrong"):
        report = tune(tmp_path, [site_on(bench)], budget=1e6)
    assert report.sites[0].entry.choice.kernel == "multiply_sum" and report.sites[0].exhausted
    assert "did not compile" in report.notes[-1]


def test_a_site_whose_untuned_kernel_is_wrong_gets_no_entry(tmp_path, clock):
    with pytest.warns(UserWarning, match="the untuned kernel is wrong"):
        report = tune(tmp_path, [site_on(Bench(clock, bowl, is_wrong=lambda variant: True))], 9)
    assert not report.sites and not load_tuning(report.output).entries


def test_a_gain_within_the_noise_keeps_the_rules_choice(tmp_path, clock):
    bench = Bench(clock, lambda variant: 99 if variant.kernel == "matrix_units" else 100, 200)
    assert tune(tmp_path, [site_on(bench)], 30).sites[0].entry.choice.kernel == "multiply_sum"


@pytest.mark.parametrize(("original", "faster"), [(99, "opgraft"), (97, "original")])
def test_a_tie_with_the_original_keeps_the_rules_verdict(tmp_path, clock, original, faster):
    site = site_on(Bench(clock, lambda variant: 100, original))
    assert tune(tmp_path, [site], 5).sites[0].entry.faster == faster


def test_when_the_original_wins_the_sites_that_it_leaves_are_tuned_too(tmp_path, clock):
    merged, part = site_on(Bench(clock, bowl, original=5)), site_on(Bench(clock, bowl), 2048)
    file = tmp_path / "tuning.json"
    run.run(lambda options: [part if options.tuning.entries else merged], Options(), file, 50)
    assert [entry.faster for entry in load_tuning(file).entries] == ["opgraft", "original"]


def test_the_largest_problem_goes_first_and_the_rest_is_reported(tmp_path, clock):
    sites = [site_on(Bench(clock, bowl), outputs) for outputs in (512, 4096, 1024)]
    report = tune(tmp_path, sites, budget=0.5)
    assert [site.entry.problem.operands["weight"] for site in report.sites] == ["bf16[4096, 4096]"]
    assert report.notes[0] == "The budget ran out with 2 of the problems not timed."
    assert "A larger budget" in report.notes[1]


def test_an_interruption_keeps_the_entries_that_were_made(tmp_path, clock):
    stopped = Bench(clock, mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path, [site_on(Bench(clock, bowl)), site_on(stopped, 512)], budget=20)
    assert len(load_tuning(tmp_path / "tuning.json").entries) == 1
