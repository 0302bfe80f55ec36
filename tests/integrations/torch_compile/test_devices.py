import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from devices import needs_gpu
from grafting import assert_as_accurate_as_eager, run_compiled
from six_patterns import model_and_inputs
from torch.fx.experimental.proxy_tensor import make_fx
from zoo import ZOO

import opgraft
from opgraft.hosts.fx.host import FxHost
from opgraft.pipeline import driver
from opgraft.pipeline.options import Options
from opgraft.targets.catalog import load_target

ROOT = Path(__file__).parents[3]


def torchrun(ranks, *arguments):
    paths = [ROOT / "tests/support", ROOT / "examples", *sys.path]
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    ours = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run(
        [*command, str(ranks), *map(str, arguments)],
        env=os.environ | ours,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not finished.returncode, finished.stderr
    return finished.stdout


def test_each_of_two_ranks_grafts_its_shards_and_nothing_across_a_collective(tmp_path):
    torchrun(2, ROOT / "tests/support/two_ranks.py", tmp_path)
    for rank, inner in enumerate((17, 16)):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen["llama"]["fused"] == {name: n for name, n in ZOO["llama"].sites.items() if n}
        linears = seen["llama"]["linears"]
        # Without the all-reduce, the last layer of each block would take in the residual.
        assert linears["o_proj"] == ["bf16[1, 3, 64] @ bf16[128, 64].T", ""]
        assert linears["down_proj"] == ["bf16[1, 3, 96] @ bf16[128, 96].T", ""]
        assert {linears[f"{name}_proj"][1] for name in "qkv"} == {"3 linear"}

        (up, relu), (down, nothing) = seen["uneven_shards"]["sites"]
        assert up.startswith(f"fp32[2, 64] @ fp32[{inner}, 64].T") and relu == "linear, with relu"
        assert down.startswith(f"fp32[2, {inner}] @ fp32[64, {inner}].T") and not nothing
        calls = ["".join(call) for call in seen["uneven_shards"]["calls"]]
        assert calls == ["Replay", "all_reduce"]
        assert seen["around_a_collective"] == ["", ""]


@pytest.mark.exhaustive
def test_the_torchrun_example():
    printed = torchrun(3, ROOT / "examples/tensor_parallel.py")
    assert " of 211 linear" in printed
    assert "The capital of France is [" in printed


@pytest.mark.parametrize(("streams", "launches"), [((1, 1), 1), ((0, 1), 2), ((1, 2), 2)])
def test_a_call_stays_on_the_stream_of_its_nodes(streams, launches):
    """Dynamo marks nodes so for a `with stream` block, which only a GPU can trace."""
    module = make_fx(lambda x, v, w: (x @ v, x @ w), tracing_mode="fake")(*torch.ones(3, 8, 8))
    products = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    for node, stream in zip(products, streams, strict=True):
        node.meta["custom"] = {"stream": stream}
    host = FxHost(module.graph, device_type="cpu", cuda_graphs=False)
    driver.run(host, load_target("x86-avx2"), Options(policy="always"))
    calls = [graft.call.meta["custom"]["stream"] for graft in host.grafts]
    assert calls == list(streams[:launches])


@needs_gpu
def test_a_stream_that_the_compiled_code_enters():
    def layers(x, first, second):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            late = F.linear(x, first)
        early = F.linear(x, second)
        torch.cuda.current_stream().wait_stream(side)
        return early, late

    side, inputs = torch.cuda.Stream(), list(torch.randn(3, 64, 64, device="cuda"))
    options, earlier = {"policy": "always", "strict": True}, len(opgraft.reports())
    result = torch.compile(layers, backend="opgraft", options=options)(*inputs)
    assert sum(report.launches for report in opgraft.reports()[earlier:]) == 2
    assert_as_accurate_as_eager(result, layers, *inputs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    model, inputs = model_and_inputs()
    for device in ("cuda:0", "cuda:1"):
        model, inputs = model.to(device), [tensor.to(device) for tensor in inputs]
        result, report = run_compiled(model, *inputs)
        assert (str(result.device), report.fused) == (device, report.found)
        assert len(report.fused) == 6
        assert_as_accurate_as_eager(result, model, *inputs, exact_dtype=torch.float32)
        x, weight = torch.ones(2, 8, 64, device=device)
        assert opgraft.functional.linear(x, weight).eq(64).all()
    assert torch.cuda.current_device() == 0
