import math

import pytest
import torch
import torch.nn.functional as F
from grafting import assert_as_accurate_as_eager, run_grafted


def tanh_gelu(g):
    return g * (0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * g * (1 + 0.044715 * g * g))))


PRODUCTS = {
    "silu": ("silu", lambda g, u: F.silu(g) * u),
    "commuted": ("silu", lambda g, u: u * F.silu(g)),
    "second as the gate": ("silu", lambda g, u: g * F.silu(u)),
    "written out": ("silu", lambda g, u: u * g * torch.sigmoid(g)),
    "by tanh": ("silu", lambda g, u: g / 2 * (1 + torch.tanh(g / 2)) * u),
    "in fp32": ("silu", lambda g, u: (F.silu(g.float()) * u.float()).to(g.dtype)),
    "gelu": ("gelu", lambda g, u: F.gelu(g) * u),
    "gelu written out": ("gelu", lambda g, u: g * (1 + torch.erf(g / math.sqrt(2))) / 2 * u),
    "tanh gelu": ("gelu_tanh", lambda g, u: F.gelu(g, approximate="tanh") * u),
    "tanh gelu written out": ("gelu_tanh", lambda g, u: tanh_gelu(g) * u),
    "relu": ("relu", lambda g, u: F.relu(g) * u),
}
PROJECTIONS = {
    "separate": lambda x, w, b: (F.linear(x, w[:24], b[:24]), F.linear(x, w[24:])),
    "packed": lambda x, w, b: F.linear(x, w, b).chunk(2, -1),
    "packed, stored (in, out)": lambda x, w, b: (x @ w[:40]).split(20, -1),
    "interleaved": lambda x, w, b: ((y := F.linear(x, w, b))[..., ::2], y[..., 1::2]),
}


def operands(dtype=torch.float32):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(2, 3, 40), (48, 40), (48,)])
    torch._dynamo.mark_static(weight)
    return x, weight / 4, bias


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(name, dtype):
    def mlp(x, weight, bias):
        return PRODUCTS[name][1](*PROJECTIONS["separate"](x, weight, bias))

    inputs = operands(dtype)
    result, report = run_grafted(mlp, *inputs)
    assert (report.fused, report.launches) == ({"gated_mlp": 1, "linear": 2}, 1)
    assert [site.problem.split("(")[0] for site in report.sites[2:]] == [PRODUCTS[name][0]]
    assert_as_accurate_as_eager(result, mlp, *inputs)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("product", ["silu", "second as the gate"])
@pytest.mark.parametrize("name", PROJECTIONS)
def test_projections(name, product, dynamic):
    def mlp(x, weight, bias):
        return PRODUCTS[product][1](*PROJECTIONS[name](x, weight, bias))

    inputs = operands()
    for stored in inputs[1:]:
        torch._dynamo.mark_static(stored)
    result, report = run_grafted(mlp, *inputs, dynamic=dynamic)
    assert (report.fused["gated_mlp"], report.launches) == (1, 1)
    assert_as_accurate_as_eager(result, mlp, *inputs)


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (lambda g, u: F.silu(g.clamp(max=7000.0)) * u, "none of SiLU"),
        (lambda g, u: F.gelu(g).clamp(-10, 10) * u, "none of SiLU"),
        (lambda g, u: g * 0.5 * (1 + torch.erf(g / 1.4142)) * u, "none of SiLU"),
        (lambda g, u: (F.silu(g) * u, g), "something else reads"),
        (lambda g, u: ((a := F.silu(g)) * u, a), "something else reads"),
    ],
)
def test_a_near_miss_is_left_with_its_reason_and_its_layers_are_grafted(product, reason):
    def mlp(x, weight, bias):
        return product(*PROJECTIONS["separate"](x, weight, bias))

    inputs = operands()
    result, report = run_grafted(mlp, *inputs)
    assert report.found == report.fused == {"linear": 2}
    assert reason in report.sites[-1].reason
    assert_as_accurate_as_eager(result, mlp, *inputs)
