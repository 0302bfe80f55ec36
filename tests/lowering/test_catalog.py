import pytest

from opgraft.lowering.catalog import built_in_names, load_target


def test_every_built_in_descriptor_loads_under_its_name_in_any_case():
    assert {"h100", "h200", "x86-avx2", "x86-avx512"} <= set(built_in_names())
    assert [load_target(name.upper()).name for name in built_in_names()] == built_in_names()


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
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "card.toml").write_text(text)
    with pytest.raises(ValueError, match=f"card.toml: .*{cause}"):
        load_target(tmp_path / "card.toml")
