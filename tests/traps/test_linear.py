import pytest
import torch
import torch.nn.functional as F
from both_hosts import WITH_KERNELS, Model, assert_left, judged, on_each_host

LINEAR = {"linear": 1}
UNFOLDED = {"do_constant_folding": False}

HONOURED = {
    "alpha and beta": lambda x, w, b: torch.addmm(b, x, w, alpha=0.3, beta=-1.7),
    "a transposed left operand": lambda x, w, b: x.T @ w,
    "a permute that swaps nothing": lambda x, w, b: x @ w.permute(0, 1),
    "two swaps": lambda x, w, b: x @ w.T.T,
    "a swap and a reshape": lambda x, w, b: x @ w.T.reshape(12, 2, 24).flatten(0, 1),
}


@on_each_host
@pytest.mark.parametrize("case", HONOURED)
def test_scales_and_transposes_are_honoured(host, case):
    """All is square here, so that a transpose which is lost would still fit."""
    model = Model(HONOURED[case], w=torch.randn(24, 24), b=torch.randn(24))
    judged(host, model, torch.randn(24, 24), expect=LINEAR, exporter=UNFOLDED)


@on_each_host
def test_a_weight_that_is_shuffled_by_a_permute(host):
    model = Model(lambda x, w: x @ w.permute(1, 0, 2).reshape(24, 24), w=torch.randn(4, 6, 24))
    judged(host, model, torch.randn(5, 24), expect=LINEAR, exporter=UNFOLDED)


@on_each_host
@pytest.mark.parametrize("shape", [(24, 1), (24, 24), (3, 1, 24), (3, 24, 24)], ids=str)
def test_an_addend_that_is_no_bias_keeps_its_broadcast(host, shape):
    def layers(x, w, b):
        return (x @ w + b, torch.addmm(b, x, w)) if b.ndim == 2 else x @ w + b

    model = Model(layers, w=torch.randn(40, 24), b=torch.randn(shape))
    judged(host, model, torch.randn(24, 40), expect={"linear": 4 - len(shape)})


@pytest.mark.parametrize("host", WITH_KERNELS)
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_a_router_tells_weights_apart_that_bf16_cannot(host, tokens):
    def route(x, w):
        logits = F.linear(x.float(), w)
        return logits, logits.argmax(-1)

    weight = (1 + torch.randperm(8) * 2.0**-12)[:, None].repeat(1, 64)
    x = torch.rand(tokens, 64).bfloat16()
    judged(host, Model(route, w=weight), x, expect={"router": 1, "linear": 1})


@on_each_host
def test_an_adapter_a_hook_and_a_tied_weight_all_contribute(host):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(30, 40), torch.nn.Linear(40, 30, bias=False)
            self.down, self.up = torch.nn.Linear(40, 4), torch.nn.Linear(4, 30)
            self.head.weight = self.table.weight
            self.head.register_forward_hook(lambda _, x, out: out + self.up(self.down(x[0])))

        def forward(self, ids):
            return self.head(self.table(ids)), self.table(ids.flip(0))

    judged(host, Tied().eval(), torch.randint(30, (2, 5)), expect={"linear": 3})


@on_each_host
def test_a_weight_that_the_graph_computes_is_left(host):
    model = Model(lambda x, w: x @ (w * x.mean()), w=torch.randn(40, 24))
    assert_left(host, model, torch.randn(5, 40), pattern="linear", because="computed")
