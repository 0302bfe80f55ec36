from pathlib import Path

import pytest
from msgspec.structs import replace

import opgraft
from opgraft.targets.catalog import as_toml, built_in_names, load_target

VERSION_1 = Path(__file__).parent / "version_1"


def test_every_built_in_descriptor_loads_under_its_name_in_any_case():
    promised = """h100 h200 a100 l4 rtx4090 b200 mi355x mi300x arc-b60 mali-g715 adreno-740
        adreno-750 xclipse-940 webgpu trainium2 x86-avx2 x86-avx512 arm-neon"""
    assert set(promised.split()) <= set(built_in_names())
    assert all(load_target(name).tested for name in built_in_names())
    assert [load_target(name.upper()).name for name in built_in_names()] == built_in_names()


@pytest.mark.parametrize("name", built_in_names())
def test_a_printed_descriptor_is_the_same_device_but_claims_no_test(tmp_path, name):
    target = load_target(name)
    (tmp_path / "copy.toml").write_text(as_toml(target))
    expected = replace(target, name="copy", description="", tested=None)
    assert load_target(tmp_path / "copy.toml") == expected


def test_figures_that_are_not_known_are_left_out():
    assert load_target("mi355x").limits.fp32_tflops is None
    assert load_target("adreno-750").limits.workgroup_counts is None
    assert load_target("mali-g715").limits.bandwidth_gb_s is None
    assert load_target("h100").limits.bf16_dot is None


@pytest.mark.parametrize("file", sorted(VERSION_1.glob("*.toml")), ids=lambda file: file.stem)
def test_descriptors_of_format_1_still_open(file):
    assert load_target(file).kernels == load_target(file.stem).kernels


def test_no_planner_knows_a_device_by_name():
    for folder in ("lowering", "declarations"):
        files = Path(opgraft.__file__).parent.glob(f"{folder}/**/*.py")
        text = "".join(file.read_text() for file in files)
        assert text and not [name for name in built_in_names() if name in text]


def test_a_fault_in_an_extended_file_is_laid_to_that_file(tmp_path):
    (tmp_path / "base.toml").write_text('format = 1\nextends = "h100"\nlimits.lanes = 7')
    (tmp_path / "card.toml").write_text('format = 1\nextends = "base.toml"')
    with pytest.raises(ValueError, match=r"base\.toml: .*limits\.lanes"):
        load_target(tmp_path / "card.toml")


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_file_changes_only_the_fields_that_it_names(tmp_path, saved):
    (tmp_path / "base.toml").write_text('format = 1\nextends = "H100"\nlimits.lanes = 64')
    file = tmp_path / "my card.toml"
    file.write_text('format = 1\nextends = "base.toml"\n[limits]\ncompute_units = 7\n', **saved)
    target, h100 = load_target(file), load_target("h100")
    assert (target.name, target.limits.compute_units, target.limits.lanes) == ("my card", 7, 64)
    assert target.limits.shared_bytes == h100.limits.shared_bytes
    assert target.preferences == h100.preferences


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('extends = "h100"', "format = 1"),
        ('format = 2\nextends = "h100"', "format = 1"),
        ('format = 1\nextends = "h100"\npreferences.linear.max_tokens.bf16 = inf', "max_tokens"),
        ("format = ", "not a TOML file"),
        ('format = 1\nextends = "card.toml"', "leads back to this file"),
        ('format = 1\nextends = "h100"\nlimits.compute_unit = 7', "unknown field `compute_unit`"),
        ('format = 1\nextends = "h100"\nlimits.compute_units = 0', r"limits\.compute_units"),
        ('format = 1\nextends = "x86-avx2"\nlimits.lanes = "8"', r"limits\.lanes"),
        ('format = 1\nextends = "h1000"', "`extends`: unknown target 'h1000'"),
        ('format = 1\nextends = ["h100"]', "`extends` is"),
        (
            'format = 1\nextend = "h100"',
            "`extends` or `kernels` is missing: it has `format`, `extend`",
        ),
        ('format = 1\nextends = "h100"\npreferences.lanes = 32', "unknown field `lanes`"),
        ('format = 1\nextends = "mi355x"\nlimits.threads_per_workgroup = 32', "threads_per_work"),
        ('format = 1\nextends = "h100"\nlimits.bandwidth_gb_s = 0', "bandwidth_gb_s"),
        ('format = 1\nextends = "webgpu"\nlimits.workgroup_counts = [9, 9]', "workgroup_counts"),
        ('format = 1\nextends = "trainium2"\nlimits.banks = -8', r"limits\.banks"),
        ('format = 1\nextends = "arc-b60"\npreferences.router.policies.depth = 48', "`depth` is"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "card.toml").write_text(text)
    with pytest.raises(ValueError, match=f"card.toml: .*{cause}"):
        load_target(tmp_path / "card.toml")
