"""Makes Inductor's generated code call our launchers without torch's dispatcher.

Going from Python into the dispatcher and back takes longer than a small layer takes to run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.ir import FallbackKernel
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V
from torch.autograd import profiler

from opgraft.ir.fused import FUSED_OPS
from opgraft.runtime import site_checks, torch_ops  # noqa: F401 (registers the ops)
from opgraft.runtime.launch import Tensors, run


def install() -> None:
    calls = {pattern: partial(_call, pattern) for pattern in FUSED_OPS}
    for name, call in {**calls, "checked": site_checks.run}.items():
        setattr(extern_kernels, f"opgraft_{name}", call)
        codegen = CustomCodegen(python=partial(_write_call, name))
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.opgraft.{name}.default"] = codegen


def _write_call(name: str, node: FallbackKernel, write: Callable[[object], None]) -> None:
    node.python_kernel_name = f"extern_kernels.opgraft_{name}"
    write(ExternKernelAllocLine(V.graph.wrapper_code, node))


def _call(pattern: str, operands: Tensors, spec: str) -> Tensors:
    if not profiler._is_profiler_enabled:
        return run(pattern, operands, spec)
    # Only the dispatcher puts an op's name in a profile.
    results: Tensors = getattr(torch.ops.opgraft, pattern).default(operands, spec)
    return results
