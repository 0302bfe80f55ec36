import json
import subprocess
import sys

import pytest
from commands import assert_refused, invoke

import opgraft
from opgraft.api import detected_targets
from opgraft.targets.catalog import built_in_names, load_target

LAYER = ["--tokens", 1, "--in-features", 2048, "--out-features", 6144]
PROBLEMS = {
    "linear": (dict(tokens=1, in_features=2048, out_features=6144), ["rows_per_wave", "unroll"]),
    "router": (dict(tokens=64, in_features=4096, out_features=192), ["tile", "split_k"]),
    "pointwise_conv": (dict(in_channels=64, out_channels=128, height=56, width=56), []),
    "gated_mlp": (dict(tokens=512, hidden=4096, intermediate=3584), ["subtiles", "groups"]),
}


def test_a_plan_shows_its_rule_its_resources_and_its_roofline():
    text = invoke("plan", "linear", "--target", "MI355X", *LAYER, "--max-compute-units", 64).stdout
    for part in (
        "selected:",
        "wave-split-K",
        "64 x 16 x 1",
        "64 x 1 x 1",
        "1024 of 1024",
        "3.15 us",
    ):
        assert part in text
    fields = json.loads(invoke("plan", "linear", "--target", "mi355x", *LAYER, "--json").stdout)
    assert (fields["selected"], fields["grid"], fields["format"]) == (True, [256, 1, 1], 1)


@pytest.mark.parametrize("target", ["host", *built_in_names()])
def test_every_target_answers_for_every_op(target):
    plans = {op: opgraft.plan(op, target=target, **sizes) for op, (sizes, _) in PROBLEMS.items()}
    legal = [op for op, plan in plans.items() if plan.legal]
    assert legal == (["gated_mlp"] if target == "trainium2" else [*PROBLEMS])
    for op, plan in plans.items():
        assert plan.reason and f": {plan.reason}" in str(plan)
        assert json.loads(plan.to_json())["reason"] == plan.reason
        assert not plan.legal or set(PROBLEMS[op][1]) <= set(plan.params)


@pytest.mark.parametrize(
    ("op", "sizes", "moved", "operations", "bound"),
    [
        ("linear", (1, 2048, 6144), 2 * (2048 * 6144 + 2048 + 6144), 2 * 2048 * 6144, "memory"),
        ("linear", (4096, 4096, 4096), 6 * 4096**2, 2 * 4096**3, "arithmetic"),
        ("router", (64, 512, 16), 2 * 64 * 512 + 4 * 16 * (512 + 64), 4 * 64 * 512 * 16, "memory"),
    ],
)
def test_the_roofline_is_the_longer_of_two_times(op, sizes, moved, operations, bound):
    named = dict(zip(("tokens", "in_features", "out_features"), sizes, strict=True))
    floor = opgraft.plan(op, target="h100", **named).roofline
    assert (floor.bytes, floor.operations, floor.bound) == (moved, operations, bound)
    assert floor.least_us == pytest.approx(max(moved / 3352e3, operations / 989.4e6))
    assert opgraft.plan(op, target="x86-avx2", **named).roofline is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["matmul"], "unknown op 'matmul'"),
        (["linear", "--tokens", 1], "linear needs in_features, out_features"),
        (["linear", *LAYER, "--height", 2], "unknown argument of linear 'height'"),
        (["linear", *LAYER, "--dtype", "int8"], "use one of bf16, fp16, fp32"),
        (["linear", *LAYER, "--tokens", -1], "tokens is -1"),
        (["linear", *LAYER, "--tokens", 10**12], "2^24"),
        (["linear", *LAYER, "--max-compute-units", 0], "max_compute_units is 0"),
        (["linear", *LAYER, "--target", "h1000"], "unknown target 'h1000'"),
    ],
)
def test_bad_input_is_one_line(arguments, cause):
    assert_refused(invoke("plan", "--target", "h100", *arguments), cause)


def test_planning_for_a_named_target_imports_no_host():
    code = (
        "import sys, opgraft; opgraft.plan('rms_norm', target='h100', tokens=1, hidden=8); "
        "assert not {'torch', 'onnx'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_targets_marks_the_detected_ones_and_says_what_ran_where():
    rows = {row["name"]: row for row in json.loads(invoke("targets", "--json").stdout)}
    assert list(rows) == built_in_names()
    here = detected_targets()
    assert rows[here[-1].name]["detected"] and sum(r["detected"] for r in rows.values()) == len(
        here
    )
    lines = {line[2:].split()[0]: line for line in invoke("targets").stdout.splitlines() if line}
    assert lines[here[-1].name].startswith("*") and lines["trainium2"].startswith(" ")
    assert "ran on real hardware" in lines["h100"] and "ran in emulation" in lines["mi355x"]


@pytest.mark.parametrize("name", ["host", "Mali-G715"])
def test_targets_prints_a_descriptor_to_start_from(tmp_path, name):
    (file := tmp_path / "mine.toml").write_text(invoke("targets", name).stdout)
    original = detected_targets()[0] if name == "host" else load_target(name)
    assert load_target(file).limits == original.limits
    assert_refused(invoke("targets", "nothing.toml"), "unknown target")
