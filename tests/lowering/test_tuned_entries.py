import json
import re
from pathlib import Path

import pytest
import torch
from descriptors import extending
from entries import entry, written
from hypothesis import given
from hypothesis import strategies as st
from launching import planned
from real_sized_ops import meta

import opgraft
from opgraft.ir.fused.linear import Layer, Linear, LinearAttrs
from opgraft.ir.fused.norm import NormAttrs
from opgraft.lowering.planners import spaces
from opgraft.lowering.tuning.file import load_tuning
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.pipeline.planning import LoneFacts
from opgraft.targets.catalog import load_target

SIZES = dict(tokens=4, in_features=1024, out_features=1024)
VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my tuning.json"


def plan(file, target="h100", **changes):
    return opgraft.plan("linear", target=target, tuning=file, **SIZES | changes)


def test_an_exact_entry_outranks_the_range_rule(file):
    written(file, entry("linear", "mi355x", SIZES, "matrix_units", tile_channels=32, depth=128))
    tuned = plan(file, "mi355x")
    assert (tuned.selected, tuned.rule, tuned.kernel) == (True, "tuned entry", "matrix_units")
    assert tuned.params["tile"] == (16, 32) and "10 µs against the original's 20" in tuned.reason
    for other in ({"tokens": 3}, {"in_features": 2048}, {"out_features": 1032}):
        assert plan(file, "mi355x", **other).rule == "wave-split-K"
    assert plan(file, "mi355x", tokens=3).reason.endswith("only for these token counts: 4")


@pytest.mark.parametrize(
    ("target", "changes", "kernel"),
    [("h100", {"tokens": 64}, "matrix_units"), ("mi355x", {"in_features": 8192}, "wave_split_k")],
)
def test_an_entry_selects_what_the_rule_leaves(file, target, changes, kernel):
    written(file, entry("linear", target, SIZES | changes, kernel))
    assert not plan(None, target, **changes).selected and plan(file, target, **changes).selected


def test_a_faster_original_is_an_entry_that_only_always_overrides(file):
    written(file, entry("linear", "h100", SIZES, "matrix_units", "original", (20, 10), warps=8))
    assert plan(None).selected
    assert not plan(file).selected and "the original is faster" in plan(file).reason
    forced = plan(file, policy="always")
    assert (forced.selected, forced.params["warps"]) == (True, 8)


def test_an_entry_runs_without_what_it_does_not_name(file):
    sizes = {"tokens": 8, "in_features": 8192, "out_features": 2048}
    written(file, entry("linear", "h100", sizes, "matrix_units", tile_channels=16))
    assert [plan(tuning, **sizes).params["split_k"] for tuning in (None, file)] == [4, 1]


def test_without_cuda_graphs_a_gain_must_repay_the_call(file):
    written(file, entry("linear", "h100", SIZES, "matrix_units", times=(10, 12)))
    assert plan(file).selected and "does not repay" in plan(file, cuda_graphs=False).reason


@pytest.mark.parametrize(
    ("changes", "kernel", "knobs", "cause"),
    [
        ({"limits.threads_per_workgroup": 128}, "matrix_units", {"warps": 8}, "256 threads"),
        ({"limits.shared_bytes": 65536}, "matrix_units", {"depth": 512, "stages": 4}, "shared"),
        ({"limits.matrix_units": False}, "matrix_units", {}, "'matrix_units' is ruled out"),
        ({}, "matrix_units", {"tile_channels": 48}, "no 'tile_channels' of 48"),
        ({}, "matrix_units", {"depth": 0}, "no 'depth' of 0"),
        ({}, "matrix_units", {"dependent_launch": 0}, "no 'dependent_launch'"),
        (
            {},
            "multiply_sum",
            {"tile_channels": 32, "depth": 1024, "warps": 1, "fold": 1},
            "registers",
        ),
        ({}, "x; y", {}, "ruled out"),
    ],
)
def test_an_entry_that_is_not_legal_falls_through(file, tmp_path, changes, kernel, knobs, cause):
    target = extending(tmp_path, "h100", changes)
    written(file, entry("linear", load_target(target), SIZES, kernel, **knobs))
    fallen, ruled = plan(file, target), plan(None, target)
    assert (fallen.selected, fallen.rule, fallen.params) == (True, ruled.rule, ruled.params)
    assert "no longer legal" in fallen.reason and cause in fallen.reason


def test_what_was_not_searched_still_follows_the_descriptor(file, tmp_path):
    target = extending(tmp_path, "h100", {"limits.dependent_launch": False}, "H100.toml")
    written(file, entry("linear", "h100", SIZES, "matrix_units", warps=8))
    assert [plan(file, target).params[name] for name in ("warps", "dependent_launch")] == [8, 0]


def test_an_entry_cannot_bring_back_an_approximation(file):
    written(file, entry("router", "h100", SIZES, "split_terms"))
    given = dict(target="h100", tuning=file, **SIZES)
    assert opgraft.plan("router", **given).approximation
    exact = opgraft.plan("router", approximate=False, **given)
    assert exact.legal and not exact.approximation


def test_a_cap_holds_for_a_tuned_persistent_grid(file):
    written(file, entry("linear", "mi355x", SIZES, "wave_split_k", rows_per_wave=4))
    tuned = plan(file, "mi355x", max_compute_units=48)
    assert (tuned.params["rows_per_wave"], tuned.grid) == (4, (48, 1, 1))


def test_entries_for_another_target_are_not_used_and_the_report_says_so(file):
    written(file, entry("linear", "h100", SIZES, "matrix_units"))
    assert plan(file, "h200").rule != "tuned entry"
    report = opgraft.explain(torch.nn.Linear(8, 8), torch.ones(8), target="h200", tuning=file)
    assert "this is h200 (units: 132) under torch, and it is for h100" in str(report)


def test_entries_for_another_number_of_units_are_not_used(file, tmp_path):
    written(file, entry("linear", "h100", SIZES, "matrix_units"))
    smaller = plan(file, extending(tmp_path, "h100", {"limits.compute_units": 114}, "h100.toml"))
    assert smaller.rule != "tuned entry" and "(units: 114)" in smaller.notes[0]


def test_a_dynamic_count_gets_a_row_for_each_entry(file):
    rows = [
        entry("linear", "h100", SIZES | {"tokens": n}, "matrix_units", warps=2) for n in (5, 40)
    ]
    layer = torch.nn.Linear(1024, 1024, bias=False).bfloat16()
    x = torch.ones(1, 40, 1024).bfloat16()
    given = dict(target="h100", policy="always", dynamic=True)
    tuned, ruled = (
        opgraft.explain(layer, x, tuning=tuning, **given).sites[0].schedule
        for tuning in (written(file, *rows), None)
    )
    for tokens in range(1, 200):
        ours, rules = (table.variant_for(tokens).params["warps"] for table in (tuned, ruled))
        assert ours == 2 != rules if tokens in (5, 40) else ours == rules


def test_a_norm_that_the_host_would_merge_is_not_grafted_by_its_time_alone(file):
    def norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6) * weight

    x, weight, sizes = torch.ones(4, 64), torch.ones(64), dict(tokens=4, hidden=64, dtype="fp32")
    written(file, entry("rms_norm", "h100", sizes, "norm_rows", warps=1))
    alone, merged = (
        opgraft.explain(model, x, target="h100", tuning=file).sites[0]
        for model in (norm, lambda x: norm(x).sin())
    )
    assert alone.fused and alone.reason.startswith("tuned")
    assert not merged.fused and "merge it" in merged.reason


def test_a_file_as_windows_saves_it_is_the_same(file):
    expected = load_tuning(written(file, entry("linear", "h100", SIZES, "matrix_units")))
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_tuning(file) == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:-9], "not a valid tuning file"),
        (lambda text: "<<<<<<< HEAD\n" + text, "not a valid tuning file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), '"format": 1'),
        (lambda text: text.replace('"opgraft"', '"ours"'), r"entries\[0\]\.faster"),
        (lambda text: text.replace('"tokens": 4', '"token": 4'), "unknown field `token`"),
        (lambda text: json.dumps({"entries": []}), '"format": 1'),
    ],
)
def test_a_bad_file_is_named_with_the_cause(file, change, cause):
    file.write_text(
        change(written(file, entry("linear", "h100", SIZES, "matrix_units")).read_text())
    )
    with pytest.raises(ValueError, match=f"my tuning.json: .*{cause}"):
        plan(file)


@pytest.mark.parametrize(
    ("op", "target", "sizes", "kernel"),
    [
        ("linear", "h100", SIZES, "multiply_sum"),
        ("router", "h100", SIZES, "split_terms"),
        ("gated_mlp", "x86-avx2", dict(tokens=1, hidden=64, intermediate=96), "dot_rows"),
    ],
)
def test_a_file_of_format_1_still_applies(op, target, sizes, kernel):
    tuned = opgraft.plan(op, target=target, tuning=VERSION_1 / "tuning.json", **sizes)
    assert (tuned.rule, tuned.kernel, tuned.params["tile"][1]) == ("tuned entry", kernel, 32)


@pytest.mark.parametrize(("target", "tried"), [("h100", 6), ("b200", 1), ("mi355x", 1)])
def test_stages_that_triton_may_not_compile_are_not_tried_and_stay_valid(target, tried):
    attrs = LinearAttrs((Layer("bf16", "out_in"),), NormAttrs("bf16", 1e-6))
    tensors, descriptor = [meta("bf16", 32, 2048), meta("bf16", 8192, 2048)], load_target(target)
    op = planned(Linear, attrs, tensors, descriptor)
    problem = problem_of(op, descriptor, Options(), LoneFacts(True))
    stages = spaces("linear", problem, op.schedule, 32, descriptor)[0].knobs["stages"]
    assert len(stages.tried) == tried
    assert stages.start in stages.tried and 4 in stages.valid


def edited(tmp_path, old, new):
    text = (Path(__file__).parent / "version_1" / "tuning.json").read_text()
    assert old in text
    (path := tmp_path / "edited.json").write_text(text.replace(old, new))
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"gated_mlp"', '"Gated_MLP"'),
        ("bf16[", "BF16["),
        ("[tokens, 64]", "[ tokens,64 ]"),
        ("x86-avx2", "X86-AVX2"),
        ('"out_in"', '"out_in", "alpha": 1.0'),
    ],
)
def test_an_entry_typed_another_way_is_the_same_entry(tmp_path, old, new):
    assert load_tuning(edited(tmp_path, old, new)) == load_tuning(edited(tmp_path, old, old))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"gated_mlp"', '"gated"', "no pattern 'gated'"),
        ("bf16[96", "bfloat16[96", "write it as in"),
        ('"layer1_weight"', '"up"', "takes x, weight, layer1_weight"),
        ('"weight_axes"', '"axes"', "unknown field `axes`"),
    ],
)
def test_an_entry_that_no_site_could_have_is_refused(tmp_path, old, new, cause):
    with pytest.raises(ValueError, match=f"entry 0: .*{cause}"):
        load_tuning(edited(tmp_path, old, new))


@given(st.randoms(use_true_random=False))
def test_no_letter_case_or_spacing_turns_an_entry_off(tmp_path_factory, random):
    def retyped(text):
        spaced = re.sub(r"[][,]", lambda mark: mark[0].center(random.randint(1, 3)), text)
        return "".join(random.choice((letter, letter.upper())) for letter in spaced)

    stored = Path(__file__).parent / "version_1" / "tuning.json"
    content = json.loads(stored.read_text())
    for key in (one["problem"] for one in content["entries"]):
        key |= {name: retyped(key[name]) for name in ("target", "pattern")}
        key["operands"] = {retyped(name): retyped(text) for name, text in key["operands"].items()}
    (path := tmp_path_factory.getbasetemp() / "retyped.json").write_text(json.dumps(content))
    assert load_tuning(path) == load_tuning(stored)
