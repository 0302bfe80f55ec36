import itertools

import pytest
import torch
import torch.nn.functional as F
from devices import DTYPES, device_of
from grafting import assert_as_accurate_as_eager, run_compiled, run_grafted

WIDTH, EPSILON = 72, 0.05


def mean_square(x, axis=-1):
    return x.float().pow(2).mean(axis, keepdim=True)


def normed(x):
    return x.float() * torch.rsqrt(mean_square(x) + EPSILON)


def divided(x, w):
    wide = x.float()
    return (wide / torch.sqrt(EPSILON + (wide * wide).sum(-1, keepdim=True) / WIDTH)).to(x.dtype)


FORMS = {
    "rounded before the weight": lambda x, w: w * normed(x).to(x.dtype),
    "rounded after the weight": lambda x, w: (normed(x) * w.float()).to(x.dtype),
    "one plus the weight": lambda x, w: (normed(x) * (1 + w.float())).to(x.dtype),
    "one plus the weight, in its type": lambda x, w: normed(x).to(x.dtype) * (w + 1),
}
SPELLINGS = FORMS | {
    "no weight": lambda x, w: normed(x).to(x.dtype),
    "built in": lambda x, w: F.rms_norm(x, [WIDTH], w, EPSILON),
    "built in, default epsilon": lambda x, w: F.rms_norm(x * 2**-12, [WIDTH], w),
    "sum, root and division": divided,
    "power": lambda x, w: (x.float() * (mean_square(x) + EPSILON) ** -0.5).to(x.dtype),
    "reciprocal": lambda x, w: (1 / (mean_square(x) + EPSILON).sqrt() * x).to(x.dtype),
    "no epsilon": lambda x, w: (x * mean_square(x).rsqrt()).to(x.dtype),
    "root rounded first": lambda x, w: x * torch.rsqrt(mean_square(x) + EPSILON).to(x.dtype),
    "axis put back": lambda x, w: (x * x.float().square().mean(-1).rsqrt()[..., None]).to(x.dtype),
    "root expanded": lambda x, w: (x * mean_square(x).rsqrt().expand_as(x)).to(x.dtype),
    "root returned too": lambda x, w: (r := mean_square(x).rsqrt(), x * r.to(x.dtype)),
    "transposed rows": lambda x, w: w * normed(x.transpose(0, 1)).to(x.dtype),
    "sliced rows": lambda x, w: w[8:40] * normed(x[..., 3:35]).to(x.dtype),
    "a weight for each row": lambda x, w: normed(x).to(x.dtype) * w[:5, None],
    "a scalar weight": lambda x, w: normed(x).to(x.dtype) * w[:1],
    "a weight of higher rank": lambda x, w: normed(x).to(x.dtype) * w[None, None, None],
    "read before its weight too": lambda x, w: ((n := normed(x).to(x.dtype)), n * w),
}
NEAR_MISSES = {
    "axis 0, not the last": lambda x: x * torch.rsqrt(mean_square(x, 0) + EPSILON),
    "not the last alone": lambda x: x * torch.rsqrt(mean_square(x, (1, 2)) + EPSILON),
    "not the square": lambda x: x * x.float().abs().pow(2.001).mean(-1, keepdim=True).rsqrt(),
    "summed, not averaged": lambda x: x * x.float().pow(2).sum(-1, keepdim=True).rsqrt(),
    "epsilon must be inside": lambda x: x / (mean_square(x).sqrt() + EPSILON),
    "passes through clamp": lambda x: x * mean_square(x).clamp(min=0.9).rsqrt(),
    "not one number": lambda x: x * torch.rsqrt(mean_square(x) + x[0, 0].float().abs()),
    "does not multiply": lambda x: x.flip(0) * torch.rsqrt(mean_square(x) + EPSILON),
}


def operands(x_dtype=torch.bfloat16, weight_dtype=torch.bfloat16, device="cpu"):
    return torch.randn(6, 5, WIDTH).to(device, x_dtype), torch.randn(WIDTH).to(device, weight_dtype)


def assert_rounds_like_eager(result, function, *inputs):
    """A rounding in the wrong place changes about a quarter of the values."""
    assert_as_accurate_as_eager(result, function, *inputs)
    expected = function(*inputs)
    pairs = zip(result, expected, strict=True) if type(result) is tuple else [(result, expected)]
    for ours, theirs in pairs:
        same = torch.isclose(ours.float(), theirs.float(), rtol=1e-6, atol=0)
        assert same.float().mean() >= 0.995


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, dynamic):
    inputs = operands()
    if dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    result, report = run_grafted(SPELLINGS[name], *inputs, dynamic=None)
    assert report.fused == {"rms_norm": 1}
    assert_rounds_like_eager(result, SPELLINGS[name], *inputs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("x_dtype", "weight_dtype"), list(itertools.permutations(DTYPES, 2)))
def test_mixed_types_after_a_residual_add(form, x_dtype, weight_dtype):
    def block(x, weight, residual):
        hidden = x + residual
        return FORMS[form](hidden, weight), hidden

    x, weight = operands(DTYPES[x_dtype], DTYPES[weight_dtype])
    inputs = x, weight, torch.randn_like(x)
    result, report = run_grafted(block, *inputs)
    assert report.fused == {"rms_norm": 1}
    assert "+ residual" in report.sites[0].problem
    assert f"{weight_dtype}[{WIDTH}]" in report.sites[0].problem
    assert_rounds_like_eager(result, block, *inputs)


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_an_fp32_weight_beside_a_bf16_input_in_the_backend(target, dynamic):
    class Norm(torch.nn.Module):
        def __init__(self, weight, epsilon):
            super().__init__()
            self.weight, self.epsilon = torch.nn.Parameter(weight), epsilon

        def forward(self, x):
            wide = x.float() * torch.rsqrt(mean_square(x) + self.epsilon)
            return (wide * self.weight).to(x.dtype)

    # Layers of one class share a compiled graph, and each must use its own weight and epsilon.
    for epsilon in (0.05, 0.7):
        x, weight = operands(torch.bfloat16, torch.float32, device_of(target))
        norm = Norm(weight, epsilon)
        result, report = run_compiled(norm, x, target=target, dynamic=dynamic)
        assert report.fused == {"rms_norm": 1}
        assert_rounds_like_eager(result, norm, x)


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_with_its_reason(reason):
    x, _ = operands()
    result, report = run_grafted(NEAR_MISSES[reason], x)
    assert not report.found
    assert reason in report.sites[0].reason
    assert_as_accurate_as_eager(result, NEAR_MISSES[reason], x)
