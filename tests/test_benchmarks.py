import argparse
import importlib
import json
import sys
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from opgraft import Report

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = ["bandwidth", "decode", "linear", "pointwise_conv", "router", "tuning"]
SCRIPTS += ["cpu_decode", "generate", "quantised", "whole_models"]


@pytest.fixture
def bench(monkeypatch):
    """The benchmarks' modules, whose short names must not outlive the test."""
    monkeypatch.syspath_prepend(FOLDER)
    names = [*SCRIPTS, "checks", "contest", "decoders", "language_models", "results", "sites"]
    names += ["manual"]
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=8):
        yield argparse.Namespace(**{name: importlib.import_module(name) for name in names})
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "").parent == FOLDER:
            del sys.modules[name]


@pytest.fixture
def recorder(bench, tmp_path):
    def new(*summarise):
        table = bench.results.Table("Title", "Speed-up", "Method")
        arguments = argparse.Namespace(out=tmp_path, device="cpu")
        return bench.results.Recorder("table", table, arguments, *summarise)

    return new


def tiny_step(bench, name="Llama-3.2-1B"):
    shape = bench.language_models.Model(name, "cpu", tiny=True)
    return bench.decoders.Step(shape, 2, 16, 1, [], "inductor")


@pytest.mark.parametrize("spoil", [lambda x: x * 1.05, lambda x: x * torch.nan, torch.Tensor.float])
def test_a_wrong_result_fails_the_check(bench, spoil):
    exact = torch.randn(64, dtype=torch.float64)
    eager = exact.bfloat16()
    assert bench.checks.require_accurate([eager], [eager], [exact]) < 0.01
    with pytest.raises(bench.checks.CheckFailed):
        bench.checks.require_accurate([eager, spoil(eager)], [eager] * 2, [exact] * 2)


def test_only_a_near_tie_excuses_another_token(bench):
    exact = torch.tensor([[1.0, 0.99, 0.0]])
    bench.checks.require_greedy(torch.tensor([1]), exact + 0.01, exact)
    with pytest.raises(bench.checks.CheckFailed, match="trails"):
        bench.checks.require_greedy(torch.tensor([2]), exact + 0.01, exact)


def test_a_rewrite_that_did_not_fire_fails_the_check(bench):
    with pytest.raises(bench.checks.CheckFailed, match="should be grafted"):
        bench.checks.require_grafted(Report("cpu", "always", []), {"linear": 1})


def test_a_wrong_kernel_is_never_timed(bench, monkeypatch):
    def wrong_at_the_end(run, **_):
        return lambda *arguments: [*run(*arguments)[:-1], torch.ones(4, 8)]

    monkeypatch.setattr(torch, "compile", wrong_at_the_end)
    torch._dynamo.utils.counters.clear()
    case = bench.sites.Case("router", partial(bench.router.site, "8x64", 4, "fp32"), "eager")
    with pytest.raises(bench.checks.CheckFailed, match="result 1 is off"):
        bench.sites.Contenders(case, "cpu")


@pytest.mark.parametrize(
    "name", ["Llama-3.2-1B", "Gemma-3-1B", "GPT-2 XL", "Whisper large-v3's decoder"]
)
def test_a_step_stays_at_the_last_position(bench, monkeypatch, name):
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    step = tiny_step(bench, name)
    assert step.run().equal(step.run())
    assert {int(layer.cumulative_length) for layer in step.cache.layers} == {15}


def test_a_step_that_leaves_the_cache_unwritten_is_never_timed(bench, monkeypatch):
    def forgetful(model, **_):
        def forward(ids, logits_to_keep, **with_cache):
            (cache,) = with_cache.values()
            before = cache.layers[-1].values.clone()
            output = model(ids, logits_to_keep=logits_to_keep, **with_cache)
            cache.layers[-1].values.copy_(before)
            return output

        return forward

    monkeypatch.setattr(torch, "compile", forgetful)
    with pytest.raises(bench.checks.CheckFailed, match="result 1 is off"):
        tiny_step(bench)


def test_a_gpu_step_is_held_to_the_faster_and_the_smaller_peer(bench, monkeypatch):
    monkeypatch.setattr(bench.decoders, "nominal_bytes_a_second", lambda: 3e12)
    measured = {"reduce-overhead": (7, 100), "max-autotune": (6, 110), "opgraft": (5, 103)}
    figures = {
        backend: {"ms": ms, "peak_bytes": peak, "bytes_read": 13.5e9}
        for backend, (ms, peak) in measured.items()
    }
    row = bench.decode.judge_step(bench.decode.STEPS["llama-8b"], "cuda", "8B", figures)
    assert [(target.what, round(target.value, 2), target.met) for target in row.targets] == [
        ("speed-up", 1.2, True),
        ("default policy", 1.4, True),
        ("peak memory", 1.03, False),
        ("bandwidth", 0.9, True),
    ]


def test_a_gpu_step_beside_other_peers_is_held_to_none_of_inductors_targets(bench, monkeypatch):
    monkeypatch.setattr(bench.decoders, "nominal_bytes_a_second", lambda: None)
    figures = {"eager": {"ms": 9, "peak_bytes": 100}, "opgraft": {"ms": 3, "peak_bytes": 100}}
    row = bench.decode.judge_step(bench.decode.STEPS["qwen3"], "cuda", "Qwen3", figures)
    assert (row.ratio, row.targets) == (3, [])


def test_a_cpu_step_is_held_to_llama_cpp_and_to_the_read(bench):
    figures = {"accelerate": 80, "llama.cpp": 84, "read": 68}
    figures = {name: {"ms": ms, "gb_s": 2472 / ms} for name, ms in figures.items()}
    row = bench.cpu_decode.judge(bench.cpu_decode.WORK["llama-1b"], "1B", figures)
    assert [(target.value, target.met) for target in row.targets] == [(1.05, True), (0.85, False)]


def test_a_wrong_token_is_never_timed(bench):
    model = bench.language_models.Model("SmolLM2-135M", "cpu", tiny=True).build()
    mask = torch.ones(1, 5, dtype=torch.int64)
    ids = model.generate(mask * 7, do_sample=False, min_new_tokens=4, max_new_tokens=4)
    bench.checks.require_generated(model, ids, mask, banned=2)
    ids[0, -1] += 1
    with pytest.raises(bench.checks.CheckFailed, match="trails"):
        bench.checks.require_generated(model, ids, mask, banned=2)


def test_a_quantised_model_is_checked_and_counted_as_it_is_stored(bench):
    shape = bench.language_models.Model("SmolLM2-135M", "cpu", tiny=True)
    model, dense = bench.quantised.Quantised(shape, "int8").build(), shape.build()
    sizes = [bench.quantised.stored_bytes(own.model.layers) for own in (model, dense)]
    assert 0.5 < sizes[0] / sizes[1] < 0.55
    ids = model.generate(torch.full((1, 5), 7), do_sample=False, min_new_tokens=4, max_new_tokens=4)
    bench.checks.require_near_eager(model, ids, 5, banned=2)
    ids[0, -1] += 1
    with pytest.raises(bench.checks.CheckFailed, match="trails"):
        bench.checks.require_near_eager(model, ids, 5, banned=2)


def test_cases_share_the_gpu_as_far_as_they_fit(bench):
    cases = [bench.contest.Case(str(size), None, "ab", size, None) for size in (1, 4, 2, 9)]
    waves = bench.contest.in_waves(cases, room=10, cores=16)
    assert [[case.name for case in wave] for wave in waves] == [["9"], ["4", "1"], ["2"]]
    assert [*map(len, bench.contest.in_waves(cases, room=100, cores=12))] == [3, 1]


def test_rows_merge_into_an_earlier_run_and_are_drawn(bench, recorder, tmp_path):
    Row = bench.results.Row
    mean = partial(bench.results.geometric_mean, "Mean", needed=2, bound=1.5)
    first = recorder(mean)
    first.add(Row("a", 9.0))
    assert not first.table.summary[0].targets
    first.add(Row("b", 4.0))
    second = recorder(mean)
    second.add(Row("a", 1.0, targets=[bench.results.at_least("speed-up", 1.0, 1.2)]))
    second.finish()

    saved = json.loads((tmp_path / "table-cpu.json").read_text("utf-8"))
    assert [(row["name"], row["ratio"]) for row in saved["rows"]] == [("a", 1), ("b", 4)]
    assert saved["rows"][1]["machine"]["torch"] == torch.__version__
    judged = (saved["rows"][0], *saved["summary"])
    assert [row["targets"][0]["met"] for row in judged] == [False, True]
    texts = set(ElementTree.parse(tmp_path / "table-cpu.svg").getroot().itertext())
    assert {"a", "b", "Mean"} <= texts


def test_a_failed_case_keeps_the_others_and_fails_the_run(bench, recorder):
    run = recorder()
    with run.attempt("bad"):
        raise bench.checks.CheckFailed("wrong")
    run.add(bench.results.Row("good", 2.0))
    with pytest.raises(SystemExit, match="Failed: bad"):
        run.finish()
    assert [(row.failure, row.ratio) for row in recorder().table.rows] == [("wrong", None), ("", 2)]


def test_the_manual_shows_each_stored_table_once_as_it_was_measured(bench):
    page = bench.manual.PAGE.read_text("utf-8")
    assert bench.manual.with_tables(page) == page
    stored = sorted(file.stem for file in bench.manual.FIGURES.glob("*.json"))
    assert sorted(bench.manual.TABLE.findall(page)) == stored
    drawn = " ".join(ElementTree.parse(bench.manual.FIGURES / "headlines.svg").getroot().itertext())
    assert all(f"{row.ratio:.2f}x" in drawn for row in bench.manual.headlines().rows)
