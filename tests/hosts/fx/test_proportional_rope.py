"""aiter's examples for Gemma 4: a rotation whose later pairs stand still, and its norm."""

import pytest
import torch
from devices import device_of
from grafting import assert_as_accurate_as_eager, run_grafted

DEVICE = device_of("mi355x")


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@pytest.mark.parametrize(
    ("head", "rotary", "of_pair_1", "of_last_pair"),
    [
        (128, 64, 0.8659643, 0.0115478),
        (256, 64, 0.9305720, 0.1074608),
        (512, 128, 0.9646616, 0.1036633),
    ],
)
def test_the_rotated_channels_start_each_half(head, rotary, of_pair_1, of_last_pair):
    pairs, turning = torch.arange(head // 2, device=DEVICE), rotary // 2
    frequencies = torch.where(pairs < turning, 10000 ** (-2 * pairs / head), 0)
    angles = torch.arange(3, device=DEVICE)[:, None] * frequencies
    x = torch.randn(2, 3, head, device=DEVICE)
    result, report = run_grafted(rotate, x, angles.cos(), angles.sin(), target="mi355x")
    assert report.fused == {"rope": 1} and f"channels 0 to {head - 1}" in report.sites[0].problem

    before, after = (torch.complex(*t[0, 1].double().chunk(2)) for t in (x, result))
    turned = (after / before).angle()
    assert turned[[1, turning - 1]].tolist() == pytest.approx([of_pair_1, of_last_pair], abs=3e-7)
    assert torch.equal(after[turning:], before[turning:])


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_norms_weight_is_read_in_its_own_type(stored):
    def norm(x, weight):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, True) + 1e-6) * weight).to(
            x.dtype
        )

    x, weight = torch.randn(4, 5376, device=DEVICE).bfloat16(), torch.randn(5376).to(DEVICE, stored)
    result, report = run_grafted(norm, x, weight, target="mi355x")
    assert report.fused == {"rms_norm": 1}
    assert_as_accurate_as_eager(result, norm, x, weight)
