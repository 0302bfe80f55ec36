"""How shaders are dispatched. Each kernel's own file tests its values."""

import re
from unittest import mock

import pytest
import torch
from descriptors import extending
from launching import planned, run_planned
from lone_problems import PROBLEMS, assert_near_expansion, operands_for

import opgraft
from opgraft.common.extras import Unavailable
from opgraft.pipeline.planning import lone_op
from opgraft.runtime import launch
from opgraft.runtime.launchers import wgsl
from opgraft.targets import adapter

pytestmark = pytest.mark.vulkan

LONGER = {
    pattern: sizes | ({"tokens": 67} if "tokens" in sizes else {"batch": 3, "height": 67})
    for pattern, sizes in PROBLEMS.items()
}


def dispatched(pattern, target, **sizes):
    """Runs the op and checks its values. Returns the shaders that reached the adapter."""
    lone = lone_op(pattern, sizes)
    tensors = operands_for(lone, target)
    op = planned(type(lone), lone.attrs, tensors, str(target))
    launch._bound.cache_clear()
    with mock.patch.object(wgsl, "commands", wraps=wgsl.commands) as commands:
        assert_near_expansion(run_planned(op, tensors), op, tensors)
    return [call.args[1] for call in commands.call_args_list]


def declared_in(source):
    """The workgroup and the bytes of its memory, as the adapter's compiler reads them."""
    constants = dict(re.findall(r"const (\w+) = (\d+)u;", source))
    (sides,) = re.findall(r"@workgroup_size\((.*?)\)", source)
    workgroup = [int(constants.get(side, side)) for side in sides.split(", ")]
    quads = re.findall(r"var<workgroup> \w+: array<vec4f, (\w+)>", source)
    assert len(quads) == source.count("var<workgroup>")
    return (*workgroup, 1, 1)[:3], sum(16 * int(constants.get(n, n)) for n in quads)


def assert_runs_as_planned(pattern, target, **sizes):
    (shader,) = dispatched(pattern, target, **sizes)
    plan = opgraft.plan(pattern, target=target, policy="always", **sizes)
    (shared,) = (use.used for use in plan.resources if "shared memory" in use.resource)
    assert (shader.workgroup, shader.grid) == (plan.workgroup, plan.grid)
    assert shader.shared_bytes == shared
    assert declared_in(shader.source) == (plan.workgroup, shared)
    return plan


@pytest.mark.parametrize("pattern", PROBLEMS)
@pytest.mark.parametrize("target", ["mali-g715", "adreno-740", "webgpu"])
def test_a_schedule_is_right_and_dispatches_what_its_plan_says(target, pattern):
    assert_runs_as_planned(pattern, target, **PROBLEMS[pattern])


@pytest.mark.parametrize(
    ("target", "sizes", "dtype", "rule", "workgroup"),
    [
        ("mali-g715", (61, 125, 131, 251), "fp16", "row-aligned", (42, 16)),
        ("mali-g715", (7, 125, 129, 253), "fp16", "row-aligned", (56, 16)),
        ("mali-g715", (13, 93, 37, 41), "fp16", "general", (32, 16)),
        ("mali-g715", (13, 93, 37, 41), "fp32", "narrow", (1, 64)),
        ("adreno-740", (13, 93, 37, 41), "fp16", "general", (16, 8)),
        ("adreno-740", (5, 9, 3, 3), "fp32", "general", (64, 2)),
        ("adreno-740", (64, 30, 1, 9), "fp16", "narrow", (16, 4)),
        ("webgpu", (13, 93, 37, 41), "fp32", "general", (4, 16)),
    ],
)
def test_each_branch_of_the_published_rule_runs(target, sizes, dtype, rule, workgroup):
    named = dict(zip(("in_channels", "out_channels", "height", "width"), sizes, strict=True))
    plan = assert_runs_as_planned("pointwise_conv", target, **named, dtype=dtype, bias=True)
    assert (plan.rule, plan.workgroup[:2]) == (rule, workgroup)


@pytest.mark.parametrize("pattern", PROBLEMS)
def test_workgroups_past_an_axis_go_on_z(tmp_path, pattern):
    few = {"limits.workgroup_counts": [3, 3, 999], "limits.threads_per_workgroup": 16}
    few |= {"preferences.pointwise_conv.threads": 16} if pattern == "pointwise_conv" else {}
    sizes = LONGER[pattern] | ({"out_channels": 3} if pattern == "pointwise_conv" else {})
    assert assert_runs_as_planned(pattern, extending(tmp_path, "webgpu", few), **sizes).grid[2] > 1


@pytest.mark.parametrize(
    ("pattern", "buffer_bytes"),
    list(zip(PROBLEMS, (16000, 9000, 50000, 20000, 30000, 3000), strict=True)),
)
def test_tokens_past_a_buffer_take_more_dispatches(tmp_path, pattern, buffer_bytes):
    target = extending(tmp_path, "webgpu", {"limits.buffer_bytes": buffer_bytes})
    assert len(dispatched(pattern, target, **LONGER[pattern])) > 1


def test_a_weight_past_a_buffer_is_declined():
    plan = opgraft.plan("linear", target="webgpu", tokens=1, in_features=4096, out_features=32000)
    assert not plan.legal and "bytes of a buffer" in plan.reason


@pytest.fixture
def least_device(monkeypatch):
    """wgpu holds it to WebGPU's default limits."""
    defaults = {
        "max-compute-invocations-per-workgroup": 256,
        "max-compute-workgroup-size-x": 256,
        "max-compute-workgroup-size-y": 256,
        "max-compute-workgroup-storage-size": 16384,
        "max-storage-buffers-per-shader-stage": 8,
    }
    device = adapter.device().adapter.request_device_sync(required_limits=defaults)
    assert not device.features
    monkeypatch.setattr(adapter, "device", lambda: device)
    yield
    launch._bound.cache_clear()


def test_webgpus_schedules_need_only_its_default_limits(least_device):
    assert_runs_as_planned("gated_mlp", "webgpu", tokens=7, hidden=5003, intermediate=9)
    assert_runs_as_planned("rms_norm", "webgpu", tokens=2, hidden=9001)


def test_a_limit_that_the_adapter_lacks_is_named(least_device):
    sizes = dict(in_channels=13, out_channels=93, height=37, width=41)
    with pytest.raises(Unavailable, match="512 as max-compute-invocations-per-workgroup"):
        dispatched("pointwise_conv", "mali-g715", **sizes)


def test_a_loop_that_mesa_would_cut_short_is_refused(monkeypatch):
    monkeypatch.setattr(adapter, "adapter_name", lambda: "llvmpipe (LLVM 15.0.6, 256 bits)")
    with pytest.raises(Unavailable, match="stops at 65535"):
        dispatched(
            "pointwise_conv", "webgpu", in_channels=1 << 18, out_channels=1, height=1, width=1
        )


def test_the_operands_are_read_again_at_each_call():
    lone = lone_op("linear", PROBLEMS["linear"])
    x, weight = tensors = operands_for(lone, "webgpu")
    op = planned(type(lone), lone.attrs, tensors, "webgpu")
    (first,) = run_planned(op, tensors)
    weight.data.mul_(2)
    assert torch.equal(run_planned(op, [x, weight])[0], 2 * first)
