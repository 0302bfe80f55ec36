"""Makes Inductor's generated code call our launchers without torch's dispatcher.

Going from Python into the dispatcher and back takes longer than a small layer takes to run. The
generated code outlives this process, so it names each call by a text that says all about it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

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
from opgraft.runtime import torch_ops  # noqa: F401 (registers the ops)
from opgraft.runtime.checks import site_checks
from opgraft.runtime.inductor import call_sites
from opgraft.runtime.launch import launcher_for, run
from opgraft.runtime.specs import Tensors

_ANY_LAYOUTS = "dynamic"


class _Calls(dict[str, Callable[..., Any]]):
    def __missing__(self, key: str) -> Callable[..., Any]:
        name, weights, layouts = key.split()
        pattern = name.removesuffix("_in_place")
        if name == pattern and FUSED_OPS[pattern].updates:
            return self.setdefault(key, partial(run, pattern))
        call = _caller(pattern, weights == "settled", fixed=layouts != _ANY_LAYOUTS)
        if name == pattern:
            return self.setdefault(key, call)
        return self.setdefault(key, lambda read, written, spec: call(read + written, spec)[0])


_calls = _Calls()


def install() -> None:
    vars(extern_kernels).update(opgraft=_calls, opgraft_checked=site_checks.run)
    in_place = [f"{pattern}_in_place" for pattern, kind in FUSED_OPS.items() if kind.updates]
    for name in (*FUSED_OPS, *in_place, "checked"):
        codegen = CustomCodegen(python=partial(_write_call, name))
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.opgraft.{name}.default"] = codegen


def forget() -> None:
    _calls.clear()


def _caller(pattern: str, settled: bool, fixed: bool) -> Callable[[Tensors, str], Tensors]:
    """A call whose sizes and strides are `fixed` looks at them only once."""
    launch = None

    def call(operands: Tensors, spec: str) -> Tensors:
        nonlocal launch
        if not (launcher := launch):
            launcher = launcher_for(pattern, operands, spec, settled)
            launch = launcher if fixed else None
        if not profiler._is_profiler_enabled:
            return launcher(operands)
        with torch._C._profiler._RecordFunctionFast(f"opgraft::{pattern}"):
            return launcher(operands)

    return call


def _write_call(name: str, node: FallbackKernel, write: Callable[[object], None]) -> None:
    if name == "checked":
        node.python_kernel_name = "extern_kernels.opgraft_checked"
    else:
        weights = "settled" if call_sites.has_settled_weights(name, node) else "fresh"
        key = f"{name} {weights} {call_sites.layouts_digest(node) or _ANY_LAYOUTS}"
        node.python_kernel_name = f"extern_kernels.opgraft[{key!r}]"
    # One function lays out the traced results and the real ones, and checking that takes time.
    for result in list[Any](node.outputs):
        result.skip_size_stride_alignment_checks = True
    write(ExternKernelAllocLine(V.graph.wrapper_code, node))
