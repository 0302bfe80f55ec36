import pytest
import torch
import torch.nn.functional as F
from devices import DEVICES
from grafting import assert_as_accurate_as_eager, run_compiled, run_grafted

FORMATS = [torch.contiguous_format, torch.channels_last]


def norm(y, v):
    return F.batch_norm(y, v[0], v[1].abs(), v[2], v[3], eps=0.1)


SPELLINGS = {
    "bias": ("", lambda x, w, v: F.conv2d(x, w, v[0])),
    "strides": ("", lambda x, w, v: F.conv2d(x, w, stride=(2, 3), dilation=2)),
    "no batch": ("", lambda x, w, v: F.conv2d(x[0], w)),
    "one axis": ("relu", lambda x, w, v: F.conv1d(x[:, :, 0], w[..., 0], v[0], stride=2).relu()),
    "same padding": ("relu6", lambda x, w, v: F.relu6(F.conv2d(x, w, padding="same"))),
    "empty pad": ("silu", lambda x, w, v: F.silu(F.conv2d(F.pad(x, [0] * 4), w))),
    "batch norm": (
        "sub, over root, mul, add, gelu",
        lambda x, w, v: F.gelu(norm(F.conv2d(x, w), v)),
    ),
    "frozen norm": (
        "mul, add",
        lambda x, w, v: F.conv2d(x, w) * v[0, :, None, None] + v[1, :, None, None],
    ),
    "residual first": ("add, hardswish", lambda x, w, v: F.hardswish(x[:, :7] + F.conv2d(x, w))),
    "residual last": (
        "gelu_tanh, add",
        lambda x, w, v: F.gelu(F.conv2d(x, w), approximate="tanh") + x[:, 3:],
    ),
    "along the width": ("", lambda x, w, v: F.conv2d(x, w) + v[0]),
    "subtracted from": ("", lambda x, w, v: v[0, :, None, None] - F.conv2d(x, w)),
    "read twice": ("", lambda x, w, v: ((y := F.conv2d(x, w)), y.relu())),
    "leaky": ("leaky_relu", lambda x, w, v: F.leaky_relu(F.conv2d(x, w))),
}


def operands(dtype=torch.float32, memory_format=torch.contiguous_format, device="cpu"):
    shapes = [(2, 10, 5, 7), (7, 10, 1, 1), (4, 7)]
    x, weight, vectors = (torch.randn(shape).to(device, dtype) for shape in shapes)
    return x.contiguous(memory_format=memory_format), weight, vectors


@pytest.mark.parametrize(
    ("dtype", "memory_format"),
    list(zip([torch.float32, torch.bfloat16], FORMATS, strict=True)),
    ids=str,
)
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, dtype, memory_format):
    (steps, function), inputs = SPELLINGS[name], operands(dtype, memory_format)
    result, report = run_grafted(function, *inputs)
    assert report.fused == {"pointwise_conv": 1}
    assert report.sites[0].launch.removeprefix("pointwise_conv, with ") == steps
    assert_as_accurate_as_eager(result, function, *inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_strides_and_dynamic_sizes_beside_inductors_own_convolutions(device, memory_format):
    def block(x, weight, vectors):
        wide = F.conv2d(x, weight[:1].transpose(0, 1).expand(-1, 1, 3, 3), groups=10, padding=1)
        return norm(F.conv2d(wide, weight, stride=2), vectors).relu()

    inputs = operands(torch.float32, memory_format, device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result, report = run_compiled(block, *inputs, dynamic=True)
        assert report.fused == {"pointwise_conv": 1}
        assert result.stride() == block(*inputs).stride()
        assert_as_accurate_as_eager(result, block, *inputs)


def test_a_convolution_of_no_channels_is_left():
    def function(x, weight, vectors):
        return F.conv2d(x[:, :0], weight[:, :0], vectors[0]).relu()

    inputs = operands()
    result, report = run_grafted(function, *inputs)
    assert report.sites == []
    assert torch.equal(result, function(*inputs))
