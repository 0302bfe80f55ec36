"""The tolerances on plain arrays: they must pass honest rounding, at any size, and little else."""

import numpy as np
import pytest
from onnx_graphs import BF16, NUMPY

from opgraft.verify.compare import OUTPUTS, compare, site_tolerance

SITE = site_tolerance(64, on_matrix_units=False)


def rounded(values, times, dtype, random):
    """As by `times` steps, each of which rounds its own value."""
    for _ in range(times - 1):
        scale = random.uniform(1, 2, values.shape)
        values = (values * scale).astype(dtype).astype(np.float64) / scale
    return values.astype(dtype)


@pytest.mark.parametrize("dtype", NUMPY)
@pytest.mark.parametrize("shape", [(), (3,), (40,), (9, 64)], ids=str)
def test_other_roundings_of_the_same_number_raise_no_alarm(dtype, shape):
    random = np.random.default_rng(0)
    for _ in range(200):
        exact = np.asarray(random.standard_t(2, shape))  # With outliers, as activations have.
        ours, original = (rounded(exact, 3, NUMPY[dtype], random) for _ in range(2))
        assert not compare("y", ours, original, exact, SITE).fault


@pytest.mark.parametrize("seed", range(20))
def test_in_bf16_one_more_rounding_and_a_small_scale_show_beside_a_huge_value(seed):
    random = np.random.default_rng(seed)
    exact = random.standard_normal((32, 64))
    exact[0, :2] = 3000, -1e38
    original = rounded(exact, 2, BF16, random)
    assert (
        "its error is" in compare("y", rounded(exact, 4, BF16, random), original, exact, SITE).fault
    )
    scaled = rounded(exact * 1.002, 2, BF16, random)
    assert compare("y", scaled, original, exact, SITE).fault
    assert "% too large throughout" in compare("y", scaled, original, exact, OUTPUTS).fault


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("axis", [1, 2])
def test_scores_beside_pixels_are_held_to_their_own_size(dtype, axis):
    random = np.random.default_rng(0)
    exact = random.uniform(0, 1, (2, 5, 100)) * np.array([4000] * 4 + [1])[:, None]
    inverted = np.concatenate([exact[:, :4], 1 - exact[:, 4:]], 1)

    def fault(ours):
        arrays = [*(rounded(values, 3, dtype, random) for values in (ours, exact)), exact]
        return compare("y", *(np.moveaxis(a, 1, axis) for a in arrays), OUTPUTS).fault

    assert not fault(exact)
    assert f"index 4 of axis {axis}" in fault(inverted)


@pytest.mark.parametrize("rows", [2, 40, 400])
def test_a_channel_that_is_small_because_it_cancels_raises_no_alarm(rows):
    random = np.random.default_rng(0)
    for spread in (0, 1e-3, 1):
        terms = 1 + spread * random.standard_normal((rows, 512))
        rests = terms * (1 - np.where(np.arange(512) % 2, 1, 1e-3) * random.normal(size=512))
        ours, original = (
            (terms * scale).astype(BF16) / scale - rests for scale in random.uniform(1, 2, (2, 512))
        )
        assert not compare(
            "y", ours.astype(BF16), original.astype(BF16), terms - rests, OUTPUTS
        ).fault


@pytest.mark.filterwarnings("error")
def test_a_row_of_nan_is_silent_and_hides_no_small_channel():
    exact = np.random.default_rng(0).standard_normal((200, 8)) * [1, *[1e4] * 7]
    exact[3] = np.nan
    original, ours = exact.astype(BF16), (exact * [2, *[1] * 7]).astype(BF16)
    assert not compare("y", original, original, exact, OUTPUTS).fault
    assert "index 0 of axis 1" in compare("y", ours, original, exact, OUTPUTS).fault


def test_a_value_may_overflow_as_the_original_or_the_exact_one_does():
    exact, original = np.array([1.0, 2, 1e6]), np.array([np.inf, np.nan, 65504], np.float16)

    def fault(*ours):
        return compare("y", np.array(ours, np.float16), original, exact, SITE).fault

    assert not fault(1, 2, np.inf) and not fault(np.inf, np.nan, 65504)
    assert "at [1], is inf" in fault(1, np.inf, np.inf)
    assert "at [0], is -inf" in fault(-np.inf, 2, np.inf)


def test_integers_must_be_as_in_the_original_or_its_float64_run():
    original = np.arange(9)
    ours, exact = np.where(original == 4, 0, original), np.where(original == 6, 0, original)
    assert "at [4], is 0, and the original is 4" in compare("y", ours, original, exact, SITE).fault
    assert not compare("y", exact, original, exact, SITE).fault


def test_zeros_must_stay_zero_and_nothing_equals_nothing():
    zeros = np.zeros((2, 3), np.float32)
    assert compare("y", zeros + 1e-3, zeros, zeros, SITE).fault
    assert not compare("y", zeros[:0], zeros[:0], zeros[:0], SITE).fault
