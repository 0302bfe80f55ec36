import pytest
from entries import entry, written

import opgraft

DEEP = dict(batch=32, in_channels=512, out_channels=2048, height=7, width=7)


def params(target="h100", **changes):
    return opgraft.plan("pointwise_conv", target=target, policy="always", **DEEP | changes).params


def test_it_is_taken_where_half_tiles_would_start_a_wave_for_four_of_them():
    chosen = params()
    assert (chosen["tile"], chosen["warps"], chosen["most_registers"]) == ((128, 128), 8, 128)


@pytest.mark.parametrize(
    "changes",
    [
        {"batch": 31},  # Half tiles then fit one wave.
        {"in_channels": 128},
        {"dtype": "bf16"},
        {"target": "a100"},
        {"target": "mi355x"},
    ],
)
def test_where_it_would_not_pay(changes):
    chosen = params(**changes)
    assert chosen["warps"] == 4 and "most_registers" not in chosen


@pytest.mark.parametrize(("warps", "cap"), [(8, 128), (4, None)])
def test_a_tuned_entry_keeps_the_cap_only_for_the_same_sums(tmp_path, warps, cap):
    tuned = entry("pointwise_conv", "h100", DEEP, "conv_pixels", warps=warps, stages=2)
    chosen = params(tuning=written(tmp_path / "tuning.json", tuned))
    assert (chosen["stages"], chosen.get("most_registers")) == (2, cap)
