"""LayerNorms as people write them, and what only looks like one."""

import pytest
import torch
import torch.nn.functional as F
from both_hosts import WITH_KERNELS, Model, assert_left, judged, on_each_host
from onnx_graphs import assert_same_answers, model_of, normal

WIDTH, EPSILON = 24, 1e-3
LAYER_NORM = {"layer_norm": 1}


def mean(x, axis=-1):
    return x.mean(axis, keepdim=True)


def by_hand(x, w, b):
    wide = x.float()
    scaled = (wide - mean(wide)) * torch.rsqrt(mean((wide - mean(wide)).pow(2)) + EPSILON)
    return (w.float() * scaled + b.float()).to(x.dtype)


SPELLINGS = {
    "torch's": lambda x, w, b: F.layer_norm(x, [WIDTH], w, b, EPSILON),
    "no bias": lambda x, w, b: F.layer_norm(x, [WIDTH], w),
    "no weight": lambda x, w, b: F.layer_norm(x, [WIDTH], None, b),
    "one plus the weight": lambda x, w, b: F.layer_norm(x, [WIDTH], w + 1, b),
    "after a residual": lambda x, w, b: (F.layer_norm(h := x + x.flip(0), [WIDTH], w, b), h),
    "by hand": by_hand,
    "var": lambda x, w, b: (x - mean(x)) / (x.var(-1, False)[..., None] + EPSILON).sqrt() * w + b,
    "two moments": lambda x, w, b: (x - mean(x)) * (mean(x * x) - mean(x) ** 2 + 1).rsqrt() * w,
}


def model(function, dtype=torch.float32):
    w, b = torch.randn(2, WIDTH).to(dtype)
    return Model(function, w=w.clone(), b=b.clone()), (torch.randn(2, WIDTH, WIDTH) + 0.5).to(dtype)


@on_each_host
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling(host, name):
    judged(host, *model(SPELLINGS[name]), expect=LAYER_NORM)


@pytest.mark.parametrize("host", WITH_KERNELS)
@pytest.mark.parametrize("name", ["torch's", "by hand"])
def test_the_kernels_in_16_bits(host, name):
    (site,) = judged(host, *model(SPELLINGS[name], torch.float16), expect=LAYER_NORM).sites
    assert site.problem.startswith("norm(fp16[") and " + fp" in site.problem


@pytest.mark.parametrize("host", WITH_KERNELS)
def test_a_large_mean_costs_the_variance_nothing_inside_a_layer(host):
    layers = torch.nn.Sequential(torch.nn.LayerNorm(200), torch.nn.Linear(200, 8)).eval()
    report = judged(host, layers, 3000 + torch.randn(1, 200), expect=LAYER_NORM | {"linear": 1})
    assert report.launches == 1


@on_each_host
@pytest.mark.parametrize(
    "centre",
    [lambda x: mean(x, 1), lambda x: x.mean(-1)[:, None], lambda x: mean(x.flip(0))],
    ids=["of the columns", "laid across the rows", "of another tensor"],
)
def test_another_mean_leaves_an_rms_norm_of_the_difference(host, centre):
    def normed(x, w, b):
        return (h := x - centre(x)) * torch.rsqrt(mean(h * h) + EPSILON) * w

    judged(host, *model(normed), expect={"rms_norm": 1})


NEAR_MISSES = {
    "not the last": lambda x: (h := x - mean(x, 1)) * torch.rsqrt(mean(h * h, 1) + EPSILON),
    "epsilon must be inside": lambda x: (h := x - mean(x)) / (mean(h * h).sqrt() + EPSILON),
    "does not multiply": lambda x: x * torch.rsqrt(mean((x - mean(x)) ** 2) + EPSILON),
}


@on_each_host
@pytest.mark.parametrize("because", NEAR_MISSES)
def test_near_misses(host, because):
    left = model(lambda x, w, b: NEAR_MISSES[because](x) * w)
    assert_left(host, *left, pattern="layer_norm", because=because)


@on_each_host
def test_moments_over_different_axes_are_no_variance(host):
    def normed(x, w, b):
        return (x - mean(x)) * torch.rsqrt(mean(x * x) - mean(x, (0, 1, 2)) ** 2 + 1) * w

    judged(host, *model(normed), expect={})


@on_each_host
@pytest.mark.parametrize(
    "normed",
    [lambda x, root: x * root, lambda x, root: x * root - mean(x) * root],
    ids=["not centred", "as Keras has it"],
)
def test_a_variance_with_no_deviations_beside_it_is_a_near_miss(host, normed):
    left = model(lambda x, w, b: normed(x, torch.rsqrt(mean(x * x) - mean(x) ** 2 + 1) * w))
    assert_left(host, *left, pattern="layer_norm", because="less its own mean")


@pytest.mark.parametrize("spread", [lambda x: x.std(0), lambda x: (x.var(-1, False) + 1).sqrt()])
def test_a_standard_deviation_alone_is_no_site(spread):
    assert not judged("fx", *model(lambda x, w, b: spread(x)), expect={}).sites


def test_the_unbiased_variance_is_a_near_miss():
    left = model(lambda x, w, b: (x - mean(x)) / (x.std(-1, keepdim=True) + EPSILON) * w)
    assert_left("fx", *left, pattern="layer_norm", because="one less than the width")


@on_each_host
@pytest.mark.parametrize("pattern", ["rms_norm", "layer_norm"])
def test_norms_of_one_tensor_that_share_all_but_their_weights_are_each_a_site(host, pattern):
    def three(x, w, b):
        h = x - mean(x) if pattern == "layer_norm" else x
        normed = h * torch.rsqrt(mean(h * h) + EPSILON)
        return normed * w, normed * b, normed.tanh()

    judged(host, *model(three), expect={pattern: 3})


@pytest.mark.parametrize("others", ["", ", beta", ", beta, bias"])
def test_onnxruntimes_own_node_adds_its_bias_before_the_norm(tmp_path, others):
    text = f"""g (float[2, 3, 16] x, float[2, 3, 16] r) => (float[2, 3, 16] y, float[2, 3, 16] s) {{
        y, , , s = com.microsoft.SkipLayerNormalization(x, r, gamma{others}) }}"""
    vectors = {name: normal(16) for name in f"gamma{others}".split(", ")}
    feeds = {"x": normal(2, 3, 16), "r": normal(2, 3, 16)}
    assert_same_answers(tmp_path, model_of(text, **vectors), LAYER_NORM, feeds)
