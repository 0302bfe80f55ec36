import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICES, needs_gpu
from grafting import assert_as_accurate_as_eager, run_compiled
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import opgraft


def layer_and_input(device="cpu", tokens=1):
    like = {"device": device, "dtype": torch.bfloat16}
    return torch.nn.Linear(2048, 2048, **like), torch.randn(tokens, 2048, **like)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_the_backend_takes_inductors_modes_and_grafts_by_default(device, mode):
    layer, x = layer_and_input(device)
    compiled = torch.compile(layer, backend="opgraft", mode=mode, fullgraph=True)
    for _ in range(3):  # A CUDA graph is warmed up, recorded and then replayed.
        assert_as_accurate_as_eager(compiled(x.normal_()), layer, x)
    assert opgraft.reports()[-1].fused == {"linear": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"polcy": "always"},
            "unknown option 'polcy': use one of target, policy, disable, approximate, mode",
        ),
        ({"policy": "never"}, "unknown policy 'never': use one of profitable, always"),
        ({"disable": ["lineer"]}, "unknown pattern 'lineer': use one of linear, rms_norm"),
        ({"target": "h300"}, "unknown target 'h300': use one of host, .*h100, h200, .*x86-avx2"),
        ({"mode": "fast"}, "unknown mode 'fast': use one of .*reduce-overhead"),
    ],
)
def test_an_unknown_choice_lists_the_valid_ones(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        run_compiled(*layer_and_input(), **options)


def test_a_disabled_pattern_is_found_and_left():
    layer, x = layer_and_input()
    result, report = run_compiled(layer, x, disable=["linear"])
    assert (report.found, report.fused) == ({"linear": 1}, {})
    assert "`disable`" in report.sites[0].reason
    assert_as_accurate_as_eager(result, layer, x)


def test_a_graph_that_needs_gradients_is_left_with_one_warning():
    layer, x = torch.nn.Linear(8, 6), torch.randn(2, 8)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (1, 2):
            result, report = run_compiled(layer, x[:tokens])
        (gradient,) = torch.autograd.grad(result.sum(), layer.weight)
    assert sum("torch.no_grad()" in str(warning.message) for warning in caught) == 1
    assert not report.fused
    assert "needs gradients" in str(report)
    torch.testing.assert_close(gradient, x.sum(0).expand(6, 8))


def test_gradients_through_a_written_input_are_left_too():
    layer, x = torch.nn.Linear(8, 6), torch.randn(2, 8)

    def write(out):
        out.copy_(layer(x))

    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        _, report = run_compiled(write, torch.zeros(2, 6))
    assert not report.fused


def test_inference_mode_is_grafted():
    layer, x = layer_and_input()
    with torch.inference_mode():
        result, report = run_compiled(layer, x)
    assert report.fused == {"linear": 1}
    assert_as_accurate_as_eager(result, layer, x)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("freezing", True), ("cpp_wrapper", True), ("use_post_grad_passes", False)],
)
def test_a_setting_that_we_cannot_work_with_is_left_with_a_warning(setting, value):
    layer, x = torch.nn.Linear(8, 6), torch.randn(2, 8)
    with config.patch({setting: value}), pytest.warns(UserWarning, match=f"turn o.*{setting}"):
        result, report = run_compiled(layer, x)
    assert not report.fused
    assert_as_accurate_as_eager(result, layer, x)


def test_a_target_for_another_device_is_left_with_a_warning(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    layer, x = layer_and_input()
    with pytest.warns(UserWarning, match="h100 runs on cuda, and this graph on cpu"):
        result, report = run_compiled(layer, x, target="h100")
    assert (report.found, report.fused) == ({"linear": 1}, {})
    assert_as_accurate_as_eager(result, layer, x)


def test_the_users_own_pass_still_runs():
    graphs = []
    with config.patch(post_grad_custom_pre_pass=graphs.append):
        _, report = run_compiled(*layer_and_input())
    assert len(graphs) == 1
    assert report.fused == {"linear": 1}


BESIDE_VECTOR_CODE = """
import torch, opgraft
from torch._inductor.utils import run_and_get_code
layer, x = torch.nn.Linear(100, 37).requires_grad_(False), torch.randn(3, 100)
model = lambda x: layer(x.sin()).cos()
compiled = torch.compile(model, backend="opgraft", options={"policy": "always"})
result, (code,) = run_and_get_code(compiled, x)
assert "at::vec" in code and opgraft.reports()[-1].fused == {"linear": 1}
torch.testing.assert_close(result, model(x))
"""


def test_a_call_between_inductors_vector_loops():
    """In a process of its own, since the other tests turn those loops off for good."""
    environment = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "1"}
    subprocess.run([sys.executable, "-c", BESIDE_VECTOR_CODE], env=environment, check=True)


def test_generated_code_skips_the_dispatcher_except_in_a_profile():
    layer, x = layer_and_input()
    compiled = torch.compile(layer, backend="opgraft")
    _, (code,) = run_and_get_code(compiled, x)
    assert "= extern_kernels.opgraft['linear " in code
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    assert [event.name for event in profile.events()].count("opgraft::linear") == 1


def test_a_cache_hit_is_reported_and_other_options_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, x = layer_and_input()

    def compile_again(**options):
        torch.compiler.reset()
        before = counters["inductor"]["fxgraph_cache_hit"]
        result, report = run_compiled(layer, x, **options)
        assert_as_accurate_as_eager(result, layer, x)
        return counters["inductor"]["fxgraph_cache_hit"] - before, report

    (cold, first), (warm, second) = compile_again(), compile_again()
    assert (cold, warm) == (0, 1)
    assert first.fused == {"linear": 1}
    assert second == first
    hits, other = compile_again(target="generic-cpu")
    assert hits == 0
    assert other.sites[0].schedule.variants[0].params["lanes"] == 4


@needs_gpu
def test_kernels_launch_on_the_current_stream_and_never_wait_for_the_device():
    layer, x = layer_and_input("cuda")
    compiled = torch.compile(layer, backend="opgraft", options={"policy": "always", "strict": True})
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.cuda._sleep(10**8)
            result = compiled(x.normal_())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert opgraft.reports()[-1].fused == {"linear": 1}
    assert_as_accurate_as_eager(result, layer, x)


@needs_gpu
def test_dependent_launch_changes_no_bit(tmp_path):
    def chain(x, weights):
        for weight in weights:
            x = F.linear(F.rms_norm(x + x.flip(-1), x.shape[-1:]), weight)
            x = F.linear(F.linear(x, weight), weight)
        return x

    plain = tmp_path / "plain.toml"
    plain.write_text('format = 1\nextends = "h100"\nlimits.dependent_launch = false')
    weights = [torch.randn(2048, 2048, device="cuda").bfloat16() / 45 for _ in range(4)]
    for tokens in (1, 2, 8):
        torch.compiler.reset()
        x = torch.empty(tokens, 2048, device="cuda", dtype=torch.bfloat16)
        for _ in range(20):
            expected, _ = run_compiled(chain, x.normal_(), weights, target=str(plain))
            result, report = run_compiled(chain, x, weights, target="h100", mode="reduce-overhead")
            assert torch.equal(result, expected)
        assert report.fused == {"linear": 12, "rms_norm": 4}


@pytest.mark.parametrize("axis", [1, -2])
def test_a_softmax_over_another_axis_is_not_taken_for_an_attention(axis):
    def slots(query, keys, values):
        return (query @ keys.mT * 0.3).softmax(axis) @ values

    inputs = torch.randn(3, 1, 2, 20, 8).unbind()
    torch.testing.assert_close(torch.compile(slots, backend="opgraft")(*inputs), slots(*inputs))
    assert not opgraft.reports()[-1].fused
