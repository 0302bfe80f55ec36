from types import SimpleNamespace

import pytest
import torch

from opgraft.runtime.launch import device_type_for
from opgraft.targets.adapter import describe_adapter
from opgraft.targets.detect import describe_gpu, describe_xpu, resolve_target
from opgraft.targets.detect_cpu import cpu_features, describe_cpu

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512vl"}


@pytest.mark.parametrize(
    ("features", "name", "lanes", "registers", "bf16_dot"),
    [
        ({"sse2"}, "generic-cpu", 4, 16, False),
        ({"asimd"}, "arm-neon", 4, 32, False),
        (AVX2, "x86-avx2", 8, 16, False),
        (AVX2 | {"avx512f"}, "x86-avx2", 8, 16, False),
        (AVX512, "x86-avx512", 16, 32, False),
        (AVX512 | {"avx512_bf16"}, "x86-avx512", 16, 32, True),
        (AVX512 | {"avx512_bf16", "amx_bf16"}, "x86-amx", 16, 32, True),
    ],
)
def test_a_cpu_is_described_by_its_features(features, name, lanes, registers, bf16_dot):
    target = describe_cpu(features, cores=7)
    limits = target.limits
    assert (target.name, limits.cores, limits.lanes) == (name, 7, lanes)
    assert (limits.vector_registers, limits.bf16_dot) == (registers, bf16_dot)


def test_only_amd_goes_without_the_second_prefetch():
    cpus = [describe_cpu(AVX512 | more, cores=2) for more in (set(), {"sse4a"})]
    assert [cpu.limits.needs_l2_prefetch for cpu in cpus] == [True, False]


def test_apple_silicon_is_neon_though_macos_lists_no_features(monkeypatch):
    sysctl = {"machdep.cpu.brand_string": "Apple M3 Pro"}
    monkeypatch.setattr("archspec.cpu.detect._darwin_sysctl_data", lambda: sysctl)
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert describe_cpu(cpu_features.__wrapped__(), cores=8).name == "arm-neon"


@pytest.mark.parametrize(
    ("reported", "major", "name", "matrix_units", "dependent_launch"),
    [
        ("NVIDIA H100 PCIe", 9, "h100", True, True),
        ("NVIDIA H200", 9, "h200", True, True),
        ("NVIDIA A100-SXM4-80GB", 8, "a100", True, False),
        ("NVIDIA L4", 8, "l4", True, False),
        ("NVIDIA GeForce RTX 4090", 8, "rtx4090", True, False),
        ("NVIDIA B200", 10, "b200", True, True),
        ("NVIDIA GB300", 10, "NVIDIA GB300", True, True),
        ("NVIDIA L40S", 8, "NVIDIA L40S", True, False),
        ("Tesla T4", 7, "Tesla T4", False, False),
    ],
)
def test_a_gpu_is_described_by_what_it_reports(
    reported, major, name, matrix_units, dependent_launch
):
    sizes = {"multi_processor_count": 114, "warp_size": 32, "shared_memory_per_block_optin": 65536}
    target = describe_gpu(SimpleNamespace(name=reported, major=major, minor=0, **sizes))
    limits = target.limits
    assert (target.name, limits.compute_units, limits.shared_bytes) == (name, 114, 65536)
    assert (limits.matrix_units, limits.dependent_launch) == (matrix_units, dependent_launch)
    assert limits.bandwidth_gb_s is None, "a card with other units does not have the listed rates"
    assert limits.architecture == f"sm_{major}0"
    assert target.preferences.pipelines_norm == (major != 10)


@pytest.mark.parametrize(
    ("reported", "architecture", "name", "has_wave_split"),
    [
        ("AMD Instinct MI355X", "gfx950:sramecc+:xnack-", "mi355x", True),
        ("AMD Radeon Graphics", "gfx950", "mi355x", True),
        ("AMD Instinct MI325X", "gfx942:sramecc+:xnack-", "mi300x", False),
        ("AMD Radeon RX 7900 XTX", "gfx1100", "AMD Radeon RX 7900 XTX", False),
    ],
)
def test_rocm_tensors_select_by_architecture(
    monkeypatch, reported, architecture, name, has_wave_split
):
    sizes = {"multi_processor_count": 256, "warp_size": 64, "shared_memory_per_block": 65536}
    card = SimpleNamespace(name=reported, major=9, minor=5, gcnArchName=architecture, **sizes)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    target = resolve_target("host", [torch.device("cpu"), torch.device("cuda")])
    limits = target.limits
    assert (target.name, limits.architecture) == (name, architecture.partition(":")[0])
    assert (limits.lanes, limits.dependent_launch, limits.tf32) == (64, False, name == "mi300x")
    assert bool(limits.bf16_dot and target.preferences.wave_split) == has_wave_split


@pytest.mark.parametrize(
    ("reported", "name"),
    [("Intel(R) Arc(TM) Pro B60 Graphics", "arc-b60"), ("Intel(R) Arc(TM) A770", None)],
)
def test_xpu_tensors_select_their_descriptor(monkeypatch, reported, name):
    sizes = {"gpu_subslice_count": 20, "sub_group_sizes": [16, 32], "max_work_group_size": 1024}
    card = SimpleNamespace(name=reported, **sizes)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: card)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    target = resolve_target("host", [torch.device("xpu")])
    assert target == describe_xpu(card) and target.name == (name or reported)
    assert (target.limits.compute_units, target.limits.lanes) == (20, 16)
    assert device_type_for(target.kernels, ["cpu", "xpu"]) == "xpu"


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("Mali-G715-Immortalis MC11", "mali-g715"),
        ("Adreno (TM) 740", "adreno-740"),
        ("Mali-G57", "Mali-G57"),
    ],
)
def test_an_adapter_is_described_by_what_it_reports(reported, name):
    reported_limits = {
        "max-compute-invocations-per-workgroup": 512,
        **{f"max-compute-workgroup-size-{axis}": 128 for axis in "xyz"},
        "max-compute-workgroup-storage-size": 20000,
        "max-compute-workgroups-per-dimension": 70000,
        "max-storage-buffer-binding-size": 1 << 29,
        "max-buffer-size": 1 << 28,
    }
    target = describe_adapter(reported, reported_limits)
    limits = target.limits
    assert (target.name, limits.threads_per_workgroup, limits.shared_bytes) == (name, 512, 20000)
    assert (limits.workgroup_counts, limits.buffer_bytes) == ((70000,) * 3, 1 << 28)
    assert bool(target.preferences.pointwise_conv.row_aligned) == (name == "mali-g715")
