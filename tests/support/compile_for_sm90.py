"""Compiles planned Triton kernels for an H100, with no device, and prints what they need.

It is a program of its own because a process that interprets Triton cannot also compile it.
"""

import itertools
import json

import torch
import triton
from launching import planned
from triton.backends.compiler import GPUTarget

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir.fused.linear import Linear, LinearAttrs
from opgraft.ir.fused.rms_norm import RmsNorm, RmsNormAttrs
from opgraft.ir.types import type_of
from opgraft.kernels.matrix import Matrix
from opgraft.kernels.triton import linear, rms_norm


def meta(dtype, *shape):
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="meta")


def problems():
    for dtype, tokens, axes in itertools.product(TORCH_DTYPES, (1, 4), ("out_in", "in_out")):
        if dtype != "fp64":
            weight = meta(dtype, 6144, 4096) if axes == "out_in" else meta(dtype, 4096, 6144)
            tensors = [meta(dtype, tokens, 4096), weight, meta(dtype, 6144)]
            yield linear, Linear, LinearAttrs(dtype, axes, addend=True), tensors
    yield (
        linear,
        Linear,
        LinearAttrs("bf16", "out_in"),
        [meta("bf16", 16, 8192), meta("bf16", 512, 8192)],
    )
    yield linear, Linear, LinearAttrs("fp32", "out_in"), [meta("bf16", 3, 7), meta("fp32", 5, 7)]
    for width in (100, 4096, 50000):
        attrs = RmsNormAttrs("bf16", 1e-6, "bf16", True, "fp32", round_normed="bf16")
        rows = meta("bf16", 5, width)
        yield rms_norm, RmsNorm, attrs, [rows, rows, meta("fp32", width)]
    yield rms_norm, RmsNorm, RmsNormAttrs("fp16"), [meta("fp16", 5, 64), meta("fp32", 1)]


class AbsentH100:
    """As much of a driver as the JIT needs to specialise and compile a kernel."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_instance(instance, matrices):
    pointers = {name: TORCH_DTYPES[matrix.dtype] for name, matrix in matrices.items()}
    return instance.kernel.warmup(*instance.bind(pointers), grid=(1,), **instance.options)


triton.runtime.driver.set_active(AbsentH100())
for kernels, kind, attrs, tensors in problems():
    op = planned(kind, attrs, tensors, "h100")
    values = op.named_operands | dict(zip(("out", "sum"), op.results, strict=False))
    types = {name: type_of(value) for name, value in values.items()}
    matrices = {name: Matrix.contiguous(type_.dtype, type_.shape) for name, type_ in types.items()}
    (variant,) = op.schedule.variants
    compiled = compile_instance(kernels.instantiate(attrs, variant, matrices), matrices)
    needs = {"kernel": variant.kernel, "shared": compiled.metadata.shared}
    needs["aligned"] = all(size % 16 == 0 for t in tensors for size in t.shape[-1:])
    print(json.dumps(needs | {"problem": op.describe(), "ptx": compiled.asm["ptx"]}))
