import pytest
import torch
import torch.nn.functional as F
from both_hosts import Model, assert_left, judged, on_each_host
from onnx_graphs import model_of, normal, saved

import opgraft

CONV = {"pointwise_conv": 1}


def conv(function, *weight):
    return Model(function, w=torch.randn(weight), b=torch.randn(6))


@on_each_host
@pytest.mark.parametrize("stride", [2, (1, 3)], ids=str)
def test_a_stride_lands_on_the_same_pixels(host, stride):
    model = conv(lambda x, w, b: F.conv2d(x, w, b, stride), 6, 4, 1, 1)
    judged(host, model, torch.randn(2, 4, 5, 7), expect=CONV)


LEFT = {
    "padding": (lambda x, w, b: F.conv2d(x, w, b, padding=(0, 1)), (6, 4), "pads"),
    "groups": (lambda x, w, b: F.conv2d(x, w, b, groups=2), (6, 2), "groups"),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2), (4, 6), "transposed"),
}


@on_each_host
@pytest.mark.parametrize("case", LEFT)
def test_what_no_kernel_does_is_left(host, case):
    function, weight, reason = LEFT[case]
    model, x = conv(function, *weight, 1, 1), torch.randn(2, 4, 5, 7)
    assert_left(host, model, x, pattern="pointwise_conv", because=reason)


@on_each_host
def test_a_border_that_was_padded_beforehand_equals_the_bias(host):
    model = conv(lambda x, w, b: F.conv2d(F.pad(x, (0, 1, 2, 0)), w, b), 6, 4, 1, 1)
    judged(host, model, torch.randn(2, 4, 5, 7), expect=CONV)


@pytest.mark.parametrize(
    ("attributes", "grafted"),
    [
        ("pads = [0, 0, 0, 1]", 0),
        ("pads = [1, 0, 0, 0]", 0),
        ('auto_pad = "SAME_UPPER", strides = [2, 2]', 1),
        ('auto_pad = "SAME_LOWER", strides = [1, 2]', 1),
        ('auto_pad = "SAME_LOWER", strides = [3, 2]', 0),
        ('auto_pad = "VALID", dilations = [2, 2]', 1),
    ],
)
def test_onnx_pads_each_edge_or_by_itself(tmp_path, attributes, grafted):
    text = f"g (float[2, 4, 5, 7] x) => (float[2, 6, H, W] y) {{ y = Conv<{attributes}>(x, w, b) }}"
    path = saved(model_of(text, w=normal(6, 4, 1, 1), b=normal(6)), tmp_path / "model.onnx")
    (site,) = opgraft.testing.assert_equivalent(path, expect={"pointwise_conv": grafted}).sites
    assert grafted or "pads" in site.reason or "these operands and attributes" in site.reason


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


LAYOUTS = {
    "a channels-last input": (F.conv2d, channels_last, (2, 4, 5, 7), (6, 4, 1, 1)),
    "one channel": (F.conv2d, channels_last, (2, 1, 5, 7), (6, 1, 1, 1)),
    "one pixel": (F.conv2d, channels_last, (2, 4, 1, 1), (6, 4, 1, 1)),
    "no batch": (F.conv2d, torch.clone, (4, 5, 7), (6, 4, 1, 1)),
    "1-D": (F.conv1d, torch.clone, (2, 4, 7), (6, 4, 1)),
    "3-D": (F.conv3d, torch.clone, (2, 4, 3, 5, 2), (6, 4, 1, 1, 1)),
}


@on_each_host
@pytest.mark.parametrize("case", LAYOUTS)
def test_each_layout_gives_the_originals_values_and_strides(host, case):
    function, laid_out, shape, weight = LAYOUTS[case]
    model = conv(lambda x, w, b: function(x, w, b), *weight)
    judged(host, model, laid_out(torch.randn(shape)), expect=CONV)


@on_each_host
def test_a_channels_last_weight(host):
    model = conv(lambda x, w, b: F.conv2d(x, w, b), 6, 4, 1, 1)
    model.w.as_strided_((6, 4, 1, 1), (4, 1, 4, 4))
    judged(host, model, torch.randn(2, 4, 5, 7), expect=CONV)
