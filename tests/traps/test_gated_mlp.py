import pytest
import torch
import torch.nn.functional as F
from both_hosts import WITH_KERNELS, Model, assert_left, judged, on_each_host

PACKED = {
    "the first half": lambda y: F.silu(y[..., :24]) * y[..., 24:],
    "the second half": lambda y: F.silu(y[..., 24:]) * y[..., :24],
    "interleaved": lambda y: F.silu(y[..., 1::2]) * y[..., ::2],
    "commuted": lambda y: y[..., :24] * F.silu(y[..., 24:]),
}
TWO_LAYERS = {"gated_mlp": 1, "linear": 2}


def gated(product, scale=0.3):
    weights = {name: torch.randn(40, 24) * scale for name in "gu"}
    return Model(lambda x, g, u: product(x @ g, x @ u), **weights)


@on_each_host
@pytest.mark.parametrize("case", PACKED)
def test_the_graphs_own_part_is_activated(host, case):
    model = Model(
        lambda x, w, b: PACKED[case](F.linear(x, w, b)), w=torch.randn(48, 40), b=torch.randn(48)
    )
    judged(host, model, torch.randn(2, 5, 40) / 4, expect={"gated_mlp": 1, "linear": 1})


@on_each_host
@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_each_activation_is_its_own_function(host, name, activation):
    model = gated(lambda gate, up: activation(gate) * up)
    report = judged(host, model, torch.randn(5, 40), expect=TWO_LAYERS)
    assert report.sites[-1].problem.startswith(f"{name}(gate)")


UNKNOWN = {
    "a scaled sigmoid": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * up,
    "a clamped gate": lambda gate, up: F.silu(gate.clamp(max=7)) * up,
    "a shifted gate": lambda gate, up: (F.silu(gate) + 0.01) * up,
    "a bare sigmoid": lambda gate, up: torch.sigmoid(gate) * up,
    "a clamped up": lambda gate, up: F.silu(gate) * up.clamp(-7, 7),
    "a shifted up": lambda gate, up: F.silu(gate) * (up + 1),
}


@on_each_host
@pytest.mark.parametrize("case", UNKNOWN)
def test_a_function_that_no_kernel_has_is_left(host, case):
    because = "up projection" if case.endswith("up") else "none of SiLU"
    model, x = gated(UNKNOWN[case], scale=1), torch.randn(5, 40)
    assert_left(host, model, x, pattern="gated_mlp", because=because, beside={"linear": 2})


@on_each_host
def test_layers_on_different_tensors_are_left(host):
    weights = {name: torch.randn(40, 24) for name in "gu"}
    model, inputs = (
        Model(lambda x, y, g, u: F.silu(x @ g) * (y @ u), **weights),
        torch.randn(2, 5, 40),
    )
    because = "different tensors"
    assert_left(host, model, *inputs, pattern="gated_mlp", because=because, beside={"linear": 2})


@pytest.mark.parametrize("host", WITH_KERNELS)
def test_a_gate_of_100_gives_no_nan(host):
    model = gated(lambda gate, up: F.silu(gate) * up)
    model.g.copy_(torch.eye(40, 24))
    x = torch.randn(4, 40).sign() * torch.tensor([[100], [89], [1000], [30]])
    judged(host, model, x, expect=TWO_LAYERS)
