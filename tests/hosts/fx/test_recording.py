"""A recording computes what the call did, at other sizes too, and equal layers share a subgraph."""

import pytest
import torch
from both_hosts import without_codegen
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from opgraft.hosts.fx.recording import Recorder
from opgraft.hosts.fx.subgraphs import DynamicSizes
from opgraft.integrations.torch_compile.recordings import Compiler
from opgraft.pipeline.options import Options


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(x, self.weight)


class Stack(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, functions))

    def forward(self, x):
        x = x + 1
        for layer in self.layers:
            x = layer(x)
        return x


def recorded(model, rows=5):
    recorder = Recorder(DynamicSizes({"rows": rows}))
    recorder.follow(model)
    x = recorder.input(["rows", 4], torch.float32, torch.device("cpu"))
    return recorder.record(lambda: model(x))


def writes_through_a_view(x, weight):
    x[:, :2].mul_(weight[:2])
    return x


FUNCTIONS = {
    "a write to the last layer's result": writes_through_a_view,
    "a view as the result": lambda x, w: (x * w).flip(0).t().t(),
    "a reshape in place": lambda x, w: (x * w).unsqueeze_(0).transpose_(1, 2).sum(0).t(),
    "constants": lambda x, w: x * torch.tensor([1.0, -2, 3, 4]) + torch.tensor(2.5).item() * w,
    "several results": lambda x, w: torch.cat(x.sort(1).values.chunk(2, 1)[::-1], 1) * w,
    "sizes as numbers": lambda x, w: x * w / x.shape[0] ** 0.5 + (2 * x.shape[0] + 1),
    "a tensor subclass": lambda x, w: (x * TwoTensor(w.detach(), -w.detach())).b,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_replays_at_another_size(name):
    model, x, sizes = Stack(*[FUNCTIONS[name]] * 3), torch.randn(9, 4), {"rows": 9}
    expected, recording = model(x), recorded(model)
    with without_codegen():
        program = Compiler(Options(strict=True)).program(recording, sizes, {"rows": 5})
    assert program.holds_at(sizes)
    run = program.bound(sizes, dict.fromkeys(recording.inputs, x) | recording.captured)
    torch.testing.assert_close(run(), expected)


def test_only_layers_that_compute_the_same_share_a_subgraph():
    def scaled(factor):
        return lambda x, weight: x * weight * factor

    stages = recorded(Stack(*map(scaled, [2.0, 2.0, 2, 0.0, -0.0, 2.0]))).stages[1:]
    subgraphs = [stage.subgraph for stage in stages]
    assert [subgraphs.index(subgraph) for subgraph in subgraphs] == [0, 0, 2, 3, 4, 0]
    assert stages[-1].paths == ("layers.5",) * 2


def test_true_is_not_taken_for_one():
    types = []

    def filled(x, weight):
        types.extend(torch.full((4,), value).dtype for value in (1, True, 1.0))
        return x * weight

    recorded(Stack(filled))
    assert types == [torch.int64, torch.bool, torch.float32]


def test_a_branch_on_a_size_limits_where_it_holds():
    recording = recorded(Stack(lambda x, w: x * w if x.shape[0] < 8 else x))
    holds = [recording.holds_at({"rows": rows}) for rows in (1, 2, 7, 8)]
    assert holds == [False, True, True, False]
