"""Where tests run. Triton kernels use a GPU if there is one, and else Triton's interpreter."""

import pytest
import torch

from opgraft.targets.catalog import load_target

HAS_GPU = torch.cuda.is_available()
TRITON_DEVICE = "cuda" if HAS_GPU else "cpu"
DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
WEBGPU, MALI, ADRENO = (
    pytest.param(name, marks=pytest.mark.vulkan) for name in ("webgpu", "mali-g715", "adreno-740")
)
ARM = pytest.param("arm-neon", marks=pytest.mark.arm)


def device_of(target):
    return TRITON_DEVICE if target != "host" and load_target(target).kernels == "triton" else "cpu"
