"""`assert_equivalent` runs each built-in target's own schedule, whatever this machine is."""

import os
import shlex
import subprocess
import sys
from collections import Counter

import pytest
import torch
from descriptors import extending
from devices import DTYPES, device_of
from exports import export
from onnx_graphs import layer, saved
from six_patterns import model_and_inputs

import opgraft
from opgraft.common.extras import Unavailable
from opgraft.kernels.wgsl import shader
from opgraft.runtime import launch
from opgraft.targets import adapter
from opgraft.targets.catalog import built_in_names, load_target
from opgraft.testing import NotEquivalent, assert_equivalent

# In an fp32 model the router has no casts, and is only a linear layer.
SITES = dict(pointwise_conv=1, rms_norm=1, rope=1, gated_mlp=1, linear=4)
IN_CI = ("mali-g715", "adreno-740", "webgpu", "mi355x", "arc-b60", "trainium2")
MARKS = {"wgsl": [pytest.mark.vulkan], "mlir": [pytest.mark.mlir]}


def cases(*in_ci):
    def case(name, dtype):
        rare = [] if name in in_ci and dtype == "bf16" else [pytest.mark.exhaustive]
        return pytest.param(name, dtype, marks=MARKS.get(load_target(name).kernels, []) + rare)

    return [case(name, dtype) for name in built_in_names() for dtype in DTYPES]


@pytest.mark.parametrize(("target", "dtype"), cases(*IN_CI))
def test_each_pattern_runs_or_is_declined_with_a_reason(target, dtype):
    model, inputs = model_and_inputs(DTYPES[dtype])
    model, inputs = model.to(device_of(target)), [x.to(device_of(target)) for x in inputs]
    report = assert_equivalent(model, *inputs, target=target, policy="always")
    assert_all_run_or_are_declined(report, target, dtype)


def assert_all_run_or_are_declined(report, target, dtype):
    family = load_target(target).kernels
    assert {site.schedule.kernels for site in report.sites if site.fused} == {family}
    if family == "mlir":
        assert report.fused == {"gated_mlp": 1, "linear": 2}
        assert report.found == Counter(SITES, router=dtype != "fp32")
        assert all("gated_mlp only" in site.reason for site in report.sites if not site.fused)
    else:
        assert report.fused == Counter(SITES, router=dtype != "fp32")


@pytest.mark.parametrize(
    ("target", "pattern", "kernel", "params"),
    [
        ("mi355x", "linear", "wave_split_k", {"workgroups": 256, "rows_per_wave": 1}),
        ("arc-b60", "router", "split_terms", {"split_k": 6}),
    ],
)
def test_a_published_rule_runs_from_a_model(target, pattern, kernel, params):
    def product(x, weight):
        return x.to(weight.dtype) @ weight.T

    x, weight = torch.randn(3, 384).bfloat16(), torch.randn(188, 384)
    inputs = [t.to(device_of(target)) for t in (x, weight if pattern == "router" else weight.to(x))]
    site, *_ = assert_equivalent(product, *inputs, target=target, policy="always").sites
    (variant,) = site.schedule.variants
    assert (site.pattern, variant.kernel) == (pattern, kernel)
    assert params.items() <= variant.params.items()


@pytest.mark.parametrize(("target", "dtype"), cases("webgpu", "mi355x", "trainium2"))
def test_the_same_for_an_onnx_file(tmp_path, target, dtype):
    model, inputs = model_and_inputs(DTYPES[dtype])
    report = assert_equivalent(export(model, inputs, tmp_path / "m.onnx"), *inputs, target=target)
    assert_all_run_or_are_declined(report, target, dtype)


@pytest.mark.vulkan
def test_a_file_is_checked_with_the_ops_that_emit_writes(tmp_path):
    model = torch.nn.Sequential(torch.nn.RMSNorm(40), torch.nn.Linear(40, 9))
    source = export(model, [torch.ones(2, 3, 40)], tmp_path / "m.onnx", dynamic=True)
    options = {"target": "mali-g715", "policy": "profitable"}
    written = opgraft.emit(source, output=tmp_path / "out", **options).report
    assert assert_equivalent(source, **options).sites == written.sites
    assert (written.fused, written.launches) == ({"rms_norm": 1, "linear": 1}, 1)


@pytest.mark.vulkan
def test_a_limit_of_the_adapter_is_named(tmp_path):
    huge = {"limits.shared_bytes": 1 << 20}
    with pytest.raises(Unavailable, match="max-compute-workgroup-storage-size"):
        assert_equivalent(
            torch.nn.Linear(1 << 16, 3),
            torch.ones(1 << 16),
            target=extending(tmp_path, "webgpu", huge),
        )


@pytest.mark.vulkan
def test_a_wrong_shader_is_caught_at_its_onnx_node_and_can_be_reproduced(tmp_path, monkeypatch):
    monkeypatch.setattr(shader, "number", lambda value: f"{value * 1.002}")
    source = saved(layer(inputs=47), tmp_path / "m.onnx")
    with pytest.raises(NotEquivalent, match=r"from linear at y: its error is 0\.00[12]") as failure:
        assert_equivalent(source, target="webgpu", reproducer=tmp_path / "case")
    _, _, code, *arguments = shlex.split(str(failure.value).partition("run: ")[2])
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    with pytest.raises(NotEquivalent, match=r"its error is 0\.00[12]"):
        exec(code)
    launch._bound.cache_clear()


@pytest.mark.vulkan
def test_vulkan_is_the_adapter_and_its_report_speaks_of_the_copies():
    model, (x, options) = torch.nn.Linear(37, 11), (torch.randn(2, 37), {"target": "Vulkan"})
    result = torch.compile(model, backend="opgraft", options=options | {"strict": True})(x)
    torch.testing.assert_close(result, model(x))
    report = opgraft.reports()[-1]
    assert (report.target, report.fused) == (adapter.adapter_name(), {"linear": 1})
    assert report.sites[0].schedule.kernels == "wgsl" and "copies" in report.notes[0]


@pytest.mark.parametrize(
    ("target", "module", "cause"),
    [("vulkan", "wgpu", "extra `vulkan`"), ("trainium2", "torch_mlir", "extra `mlir`")],
)
def test_a_missing_extra_is_named(monkeypatch, target, module, cause):
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(adapter, "device", adapter.device.__wrapped__)
    with pytest.raises(Unavailable, match=cause):
        assert_equivalent(torch.nn.Linear(3, 3), torch.ones(3), target=target)


def run_python(code, **environment):
    """As a user's own process, in which Triton does not interpret."""
    plain = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=plain | environment, capture_output=True, text=True)


@pytest.mark.vulkan
def test_a_missing_adapter_is_named():
    none = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), "/none.json")
    run = run_python("from opgraft.cli import app; app(['targets', 'vulkan'])", **none)
    assert run.returncode == 2 and "mesa-vulkan-drivers" in run.stderr


@pytest.mark.vulkan
@pytest.mark.mlir
@pytest.mark.parametrize(
    "first",
    [
        "opgraft.plan('rms_norm', target='vulkan', tokens=1, hidden=8)",
        "import triton, wgpu; wgpu.gpu.enumerate_adapters_sync()",
    ],
    ids=["we list adapters", "the user lists them"],
)
def test_one_process_runs_every_family(first):
    """Listing adapters may load Mesa's OpenGL driver, whose LLVM clashes with the other two."""
    run = run_python(f"""
import opgraft, torch
{first}
from opgraft.testing import assert_equivalent

def mlp(x, gate, up):
    return torch.nn.functional.silu(x @ gate.T) * (x @ up.T)

for target in ("webgpu", "trainium2", "mi355x"):
    inputs = torch.randn(3, 9), torch.randn(5, 9), torch.randn(5, 9)
    report = assert_equivalent(mlp, *inputs, target=target, policy="always")
    print(report.sites[0].schedule.kernels, report.fused["gated_mlp"])
""")
    assert run.stdout.split() == ["wgsl", "1", "mlir", "1", "triton", "1"], run.stderr
