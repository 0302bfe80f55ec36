"""Makes Inductor's generated code call our launchers without torch's dispatcher.

Going from Python into the dispatcher and back takes longer than a small layer takes to run. The
generated code outlives this process, so it names each call by a text that says all about it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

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
from opgraft.runtime.launch import Tensors, bound, decode, layouts_of, run

_LOAD_EARLY = ("linear", "gated_mlp")
_ANY_LAYOUTS = "dynamic"
_waited: WeakKeyDictionary[object, set[object]] = WeakKeyDictionary()
"""For each generated function, the devices on which one of its calls has waited for all before."""


class _Calls(dict[str, Callable[..., Any]]):
    def __missing__(self, key: str) -> Callable[..., Any]:
        name, weights, layouts = key.split()
        pattern = name.removesuffix("_in_place")
        call = _caller(pattern, weights == "settled", fixed=layouts != _ANY_LAYOUTS)
        if name != pattern:
            return self.setdefault(key, lambda read, written, spec: call(read + written, spec)[0])
        return self.setdefault(key, partial(run, name) if FUSED_OPS[name].updates else call)


_calls = _Calls()


def install() -> None:
    vars(extern_kernels).update(opgraft=_calls, opgraft_checked=site_checks.run)
    in_place = [f"{pattern}_in_place" for pattern, kind in FUSED_OPS.items() if kind.updates]
    for name in (*FUSED_OPS, *in_place, "checked"):
        codegen = CustomCodegen(python=partial(_write_call, name))
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.opgraft.{name}.default"] = codegen


def _caller(pattern: str, settled: bool, fixed: bool) -> Callable[[Tensors, str], Tensors]:
    """A call whose sizes and strides are `fixed` looks at them only once."""
    launch = None

    def call(operands: Tensors, spec: str) -> Tensors:
        nonlocal launch
        if not (launcher := launch):
            launcher = bound(pattern, spec, settled, *layouts_of(operands))
            launch = launcher if fixed else None
        if not profiler._is_profiler_enabled:
            return launcher(operands)
        with torch._C._profiler._RecordFunctionFast(f"opgraft::{pattern}"):
            return launcher(operands)

    return call


def _write_call(name: str, node: FallbackKernel, write: Callable[[object], None]) -> None:
    node.python_kernel_name = "extern_kernels.opgraft_checked"
    if name != "checked":
        spec = node.constant_args[-1]
        weights = "settled" if name in _LOAD_EARLY and _are_settled(name, node, spec) else "fresh"
        node.python_kernel_name = (
            f"extern_kernels.opgraft['{name} {weights} {_digest(node, spec)}']"
        )
    write(ExternKernelAllocLine(V.graph.wrapper_code, node))


def _are_settled(pattern: str, node: FallbackKernel, spec: str) -> bool:
    """Whether its weights may be loaded while earlier kernels run.

    The first such call in a function waits for all that came before it, such as an optimizer's
    step, and lets no kernel start until then. After that, only this graph could write a weight.
    """
    graph, kind, inputs = V.graph, FUSED_OPS[pattern], list[Any](node.inputs)
    named = dict(zip(kind.operand_names(decode(kind, spec)[0]), inputs, strict=True))
    weights = {operand.get_name() for name, operand in named.items() if "weight" in name}
    stored = {*graph.graph_inputs, *graph.constants} - {
        *graph.mutated_inputs,
        *graph.mutated_buffers,
    }
    waited = _waited.setdefault(graph.wrapper_code, set())
    settled = node.get_device() in waited and weights <= stored
    if all(graph.sizevars.statically_known_gt(operand.get_numel(), 0) for operand in inputs):
        waited.add(node.get_device())
    return settled


def _digest(node: FallbackKernel, spec: str) -> str:
    layouts = [operand.get_layout() for operand in list[Any](node.inputs)]
    if any(getattr(n, "free_symbols", ()) for t in layouts for n in (*t.size, *t.stride)):
        return _ANY_LAYOUTS
    described = [(str(t.device), t.dtype, t.size, t.stride) for t in layouts]
    return hashlib.sha256(repr((spec, described)).encode()).hexdigest()[:32]
