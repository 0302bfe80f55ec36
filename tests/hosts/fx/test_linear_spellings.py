import pytest
import torch
import torch.nn.functional as F
from devices import DTYPES, device_of
from grafting import assert_as_accurate_as_eager, run_grafted

TOKENS, IN, OUT = 3, 40, 24

SPELLINGS = {
    "linear": lambda x, w, b: F.linear(x, w),
    "bias": lambda x, w, b: F.linear(x, w, b),
    "bias added first": lambda x, w, b: b + x @ w.T,
    "vector": lambda x, w, b: F.linear(x[0, 0], w, b),
    "einsum": lambda x, w, b: torch.einsum("bti,oi->bto", x, w),
    "alpha and beta": lambda x, w, b: torch.addmm(b, x[0], w.T, alpha=0.3, beta=-1.5),
    "scaled afterwards": lambda x, w, b: F.linear(x, w, b) * 0.37,
    "addend for each token": lambda x, w, b: torch.addmm(x[1, :, :1], x[0], w.T),
    "full addend": lambda x, w, b: torch.addmm(x[1, :, :OUT], x[0], w.T, beta=2),
    "sliced activation": lambda x, w, b: F.linear(x[..., 3:23], w[:, 5:25], b),
    "stepped activation": lambda x, w, b: F.linear(x[..., ::2], w[:, 1::2], b),
    "last token": lambda x, w, b: F.linear(x[:, -1:], w),
    "transposed activation": lambda x, w, b: F.linear(x.transpose(0, 1), w, b),
    "transposed left operand": lambda x, w, b: x[0, :, :5].T @ w[:TOKENS],
    "expanded activation": lambda x, w, b: F.linear(x[:1].expand(4, -1, -1), w),
    "part of a packed weight": lambda x, w, b: F.linear(x, w.chunk(2)[1]),
    "upcast": lambda x, w, b: F.linear(x.float(), w.float(), b.float()),
    "read before its bias too": lambda x, w, b: ((y := F.linear(x, w)), y + b),
    "reshaped into heads": lambda x, w, b: F.linear(x, w).view(2, TOKENS, 4, 6).transpose(1, 2),
}


def operands(dtype=torch.bfloat16, device="cpu"):
    shapes = [(2, TOKENS, IN), (OUT, IN), (OUT,)]
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, dynamic):
    inputs = operands()
    torch._dynamo.mark_static(inputs[1], 0)
    result, report = run_grafted(SPELLINGS[name], *inputs, dynamic=dynamic)
    assert report.fused == {"linear": 1} | ({"router": 1} if name == "upcast" else {})
    assert_as_accurate_as_eager(result, SPELLINGS[name], *inputs)


@pytest.mark.parametrize("target", ["host", "h100"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stored", ["out_in", "in_out"])
def test_each_type_and_weight_layout(target, dtype, stored):
    def layer(x, weight, bias):
        return x @ (weight.T if stored == "out_in" else weight) + bias

    x, weight, bias = operands(DTYPES[dtype], device_of(target))
    inputs = x, weight if stored == "out_in" else weight.T.contiguous(), bias
    result, report = run_grafted(layer, *inputs, target=target)
    assert report.fused == {"linear": 1}
    assert_as_accurate_as_eager(result, layer, *inputs)


def test_an_addend_with_a_beta_of_zero_is_not_read():
    x, weight, bias = operands()
    result, report = run_grafted(
        lambda x, w, b: torch.addmm(b, x, w.T, beta=0), x[0], weight, bias.fill_(torch.nan)
    )
    assert report.fused == {"linear": 1}
    assert_as_accurate_as_eager(result, F.linear, x[0], weight)


def test_a_rounding_that_is_part_of_a_torch_op_is_left():
    def total(x, weight):
        return (x @ weight.T).sum(-1, dtype=torch.bfloat16)

    x, weight, _ = operands(torch.float32)
    result, report = run_grafted(total, x, weight)
    assert "only inside one of torch's ops" in report.sites[0].reason
    assert torch.equal(result, total(x, weight))


def test_attention_is_not_a_linear_layer():
    _, report = run_grafted(lambda x: x @ x.mT, operands()[0])
    assert report.sites == []
