import pytest
import torch
from entries import entry, written
from launching import planned
from real_sized_ops import meta

import opgraft
from opgraft.ir.fused.epilogue import Step
from opgraft.ir.fused.pointwise_conv import PointwiseConv, PointwiseConvAttrs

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
        {"in_channels": 520},
        {"out_channels": 2040},
        {"dtype": "bf16"},
        {"activation": "gelu"},
        {"target": "b200"},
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


def image(channels, dtype="fp16", layout=torch.channels_last):
    return meta(dtype, 32, channels, 7, 7).contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("added", "is_square"),
    [
        ([*[meta("fp16", 2048)] * 4, image(2048)], True),
        ([meta("fp16", 2048)] * 5, False),
        ([meta("fp32", 2048)], False),
        ([image(2048)] * 2, False),
        ([image(2048, layout=torch.contiguous_format)], False),
    ],
)
def test_operands_that_would_spill_keep_half_tiles(added, is_square):
    attrs = PointwiseConvAttrs("fp16", epilogue=(Step("add", "fp16"),) * len(added))
    op = planned(PointwiseConv, attrs, [image(512), meta("fp16", 2048, 512, 1, 1), *added], "h100")
    assert ("most_registers" in op.schedule.variants[0].params) == is_square
