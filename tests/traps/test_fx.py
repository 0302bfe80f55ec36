"""tests/hosts/fx/test_graft_contract.py has writes, changed weights, autocast and strides."""

from functools import partialmethod
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICES
from grafting import assert_as_accurate_as_eager, run_compiled
from torch._dynamo.utils import counters

import opgraft
from opgraft.integrations.torch_compile import graft_pass

pytestmark = pytest.mark.parametrize("device", DEVICES)


class Layer(torch.nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.epsilon, self.scale = epsilon, torch.nn.Parameter(torch.randn(40))
        self.linear = torch.nn.Linear(40, 24)

    def forward(self, x):
        root = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return self.linear(x * root * self.scale)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_layers_that_share_a_graph_use_their_own_weights_and_epsilon(device, dynamic):
    layers, known = [Layer(e).to(device) for e in (0.25, 0.25, 3.0)], len(opgraft.reports())
    x = torch.randn(3, 40, device=device)
    for layer in layers * 2:
        result, report = run_compiled(layer, x, dynamic=dynamic)
        assert report.fused == {"rms_norm": 1, "linear": 1}
        assert_as_accurate_as_eager(result, layer, x)
    assert len(opgraft.reports()) - known < len(layers)


def test_a_dynamic_row_count_compiles_once_beside_1_and_0(device):
    layer, known, graphs = Layer(0.25).to(device), len(opgraft.reports()), []
    for rows in (2, 300, 7, 1, 0, 40):
        x = torch.randn(rows, 40, device=device)
        result, report = run_compiled(layer, x, dynamic=True)
        assert report.fused == {"rms_norm": 1, "linear": 1}
        assert_as_accurate_as_eager(result, layer, x)
        graphs.append(len(opgraft.reports()) - known)
    assert graphs == [1, 1, 1, 2, 3, 3]


def test_an_adapter_that_is_merged_into_a_weight_is_used_by_the_next_replay(device):
    x = torch.randn(2, 40, device=device).bfloat16()
    weight = torch.nn.Parameter(torch.randn(24, 40, device=device))

    def route(x):
        return F.linear(x.float(), weight)

    for _ in range(4):
        result, report = run_compiled(route, x, mode="reduce-overhead")
        assert report.fused == {"router": 1, "linear": 1}
        torch.testing.assert_close(result, route(x), rtol=0, atol=1e-4)
        weight.data += torch.randn(24, 2, device=device) @ torch.randn(2, 40, device=device)


def test_a_change_to_any_source_misses_the_compile_cache(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, x = torch.nn.Linear(40, 24, device=device), torch.randn(3, 40, device=device)
    read_text = graft_pass.Path.read_text

    def edited(path, file, *arguments, **named):
        return read_text(path, *arguments, **named) + "\n" * path.match(f"opgraft/{file}")

    def hits():
        torch.compiler.reset()
        graft_pass._package_digest.cache_clear()
        before = counters["inductor"]["fxgraph_cache_hit"]
        assert run_compiled(layer, x)[1].fused == {"linear": 1}
        return counters["inductor"]["fxgraph_cache_hit"] - before

    assert hits() == 0
    for file in ("passes/linear.py", "runtime/torch_ops.py", "kernels/cpu/sums.h"):
        with mock.patch.object(graft_pass.Path, "read_text", partialmethod(edited, file)):
            assert hits() == 0, file
    assert hits() == 1
