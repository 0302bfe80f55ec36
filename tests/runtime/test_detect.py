from types import SimpleNamespace

import pytest

from opgraft.runtime.detect import describe_gpu
from opgraft.runtime.detect_cpu import describe_cpu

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


@pytest.mark.parametrize(
    ("reported", "major", "name", "matrix_units", "dependent_launch"),
    [
        ("NVIDIA H100 PCIe", 9, "h100", True, True),
        ("NVIDIA H200", 9, "h200", True, True),
        ("NVIDIA A100-SXM4-80GB", 8, "a100", True, False),
        ("NVIDIA L4", 8, "l4", True, False),
        ("NVIDIA GeForce RTX 4090", 8, "rtx4090", True, False),
        ("NVIDIA B200", 10, "b200", True, True),
        ("NVIDIA L40S", 8, "NVIDIA L40S", True, False),
        ("Tesla T4", 7, "Tesla T4", False, False),
    ],
)
def test_a_gpu_is_described_by_what_it_reports(
    reported, major, name, matrix_units, dependent_launch
):
    sizes = {"multi_processor_count": 114, "warp_size": 32, "shared_memory_per_block_optin": 65536}
    target = describe_gpu(SimpleNamespace(name=reported, major=major, **sizes))
    limits = target.limits
    assert (target.name, limits.compute_units, limits.shared_bytes) == (name, 114, 65536)
    assert (limits.matrix_units, limits.dependent_launch) == (matrix_units, dependent_launch)
    assert limits.bandwidth_gb_s is None, "a card with other units does not have the listed rates"
