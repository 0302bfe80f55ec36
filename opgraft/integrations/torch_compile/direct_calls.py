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

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.importer import has_streams
from opgraft.hosts.fx.internals import FallbackKernel, V, profiler
from opgraft.ir.fused import FUSED_OPS
from opgraft.runtime import replay, runs, torch_ops
from opgraft.runtime.launch import launcher_for, recorded, run
from opgraft.runtime.specs import Tensors, decode, layouts_of

_ANY_LAYOUTS = "dynamic"
_REPLAYS = ("Replay", "Replay_in_place")
_LOAD_EARLY = ("linear", "gated_mlp")
_ALIGNS_LATE = torch.__version__ >= "2.12.0.dev0"
"""After torch 2.11, a misaligned argument may be copied just before its first use."""
_waited: WeakKeyDictionary[object, set[object] | None] = WeakKeyDictionary()
"""For each generated function, the devices on which one of its calls has waited for all before.

None for a function with streams.
"""


class _Calls(dict[str, Callable[..., Any]]):
    def __missing__(self, key: str) -> Callable[..., Any]:
        name, weights, layouts = key.split()
        if name in _REPLAYS:
            replayer = _replayer(fixed=not layouts.startswith(_ANY_LAYOUTS))
            in_place = partial(torch_ops.as_in_place, replayer)
            return self.setdefault(key, replayer if name == "Replay" else in_place)
        pattern = name.removesuffix("_in_place")
        if name == pattern and FUSED_OPS[pattern].updates:
            return self.setdefault(key, partial(run, pattern))
        call = _caller(pattern, weights == "immutable", fixed=layouts != _ANY_LAYOUTS)
        if name == pattern:
            return self.setdefault(key, call)
        return self.setdefault(key, lambda read, written, spec: call(read + written, spec)[0])


_calls = _Calls()


def install() -> None:
    vars(internals.extern_kernels).update(opgraft=_calls, opgraft_checked=_checked)
    in_place = [f"{pattern}_in_place" for pattern, kind in FUSED_OPS.items() if kind.updates]
    for name in (*FUSED_OPS, *in_place, "checked"):
        _write_directly(name, name)


def replay_op(results: int, writes: bool) -> Any:
    _write_directly(name := torch_ops.define_replay(results, writes), _REPLAYS[writes])
    return getattr(torch.ops.opgraft, name).default


def _write_directly(op: str, name: str) -> None:
    codegens = internals.extern_codegen.CUSTOM_EXTERN_KERNEL_CODEGEN
    codegen = internals.extern_codegen.CustomCodegen(python=partial(_write_call, name))
    codegens[f"torch.ops.opgraft.{op}.default"] = codegen


def _checked(*arguments: Any) -> Any:
    from opgraft.verify.torch import site_checks

    return site_checks.run(*arguments)


def forget() -> None:
    _calls.clear()


def _caller(pattern: str, immutable: bool, fixed: bool) -> Callable[[Tensors, str], Tensors]:
    """A call whose sizes and strides are `fixed` looks at them only once."""
    launch = None

    def call(operands: Tensors, spec: str) -> Tensors:
        nonlocal launch
        if not (launcher := launch):
            launcher = launcher_for(pattern, layouts_of(operands), spec, immutable)
            launch = launcher if fixed else None
        if not profiler._is_profiler_enabled:  # `internals` has checked that it exists.
            return launcher(operands)
        with recorded(pattern, operands, spec):
            return launcher(operands)

    return call


def _replayer(fixed: bool) -> Callable[[Tensors, list[int], str], Tensors]:
    """Its tensors' layouts may be `fixed`. Sizes that it is given never are."""
    own, binding = None, None

    def call(tensors: Tensors, sizes: list[int], spec: str) -> Tensors:
        nonlocal own, binding
        inputs = [*tensors, *sizes]
        if not (launch := binding):
            own = own or replay.Replay(runs.decode(spec))
            launch = own.binding_for(inputs)
            binding = launch if fixed and not sizes else None
        return launch(inputs)

    return call


def _write_call(name: str, node: FallbackKernel, write: Callable[[object], None]) -> None:
    if name == "checked":
        node.python_kernel_name = "extern_kernels.opgraft_checked"
    else:
        weights = "immutable" if has_immutable_weights(name, node) else "mutable"
        # A replay keeps its bindings, so two of them cannot share a key.
        own = f"-{_digest(node.constant_args[-1])}" if name in _REPLAYS else ""
        key = f"{name} {weights} {layouts_digest(node) or _ANY_LAYOUTS + own}"
        node.python_kernel_name = f"extern_kernels.opgraft[{key!r}]"
    # One function lays out the traced results and the real ones, and checking that takes time.
    for result in list[Any](node.outputs):
        result.skip_size_stride_alignment_checks = True
    write(internals.ExternKernelAllocLine(V.graph.wrapper_code, node))


def has_immutable_weights(pattern: str, node: FallbackKernel) -> bool:
    """Whether they may be loaded while earlier kernels run. Ask once for each call, in order.

    The first such call in a function waits for all that came before it, such as an optimizer's
    step, and lets no kernel start until then. After that, only this graph could write a weight.
    That wait holds within one stream, so a graph that names any stream loads nothing early.
    """
    if pattern not in _LOAD_EARLY:
        return False
    graph, kind, inputs = V.graph, FUSED_OPS[pattern], list[Any](node.inputs)
    roles = kind.operand_roles(decode(kind, node.constant_args[-1])[0]).values()
    weights = {t.get_name() for t, role in zip(inputs, roles, strict=True) if role == "weight"}
    written = {*graph.mutated_inputs, *graph.mutated_buffers}
    if _ALIGNS_LATE:
        written |= {graph.graph_input_names[index] for index in graph.inputs_to_check or ()}
    if graph.wrapper_code not in _waited:
        _waited[graph.wrapper_code] = None if has_streams(graph.graph) else set()
    if (waited := _waited[graph.wrapper_code]) is None:
        return False
    are_inputs = weights <= {*graph.graph_inputs, *graph.constants} - written
    immutable = node.get_device() in waited and are_inputs
    if all(graph.sizevars.statically_known_gt(operand.get_numel(), 0) for operand in inputs):
        waited.add(node.get_device())
    return immutable


def layouts_digest(node: FallbackKernel) -> str | None:
    """Of its spec, sizes and strides. None if those may change between calls."""
    layouts = [operand.get_layout() for operand in list[Any](node.inputs)]
    if any(getattr(n, "free_symbols", ()) for t in layouts for n in (*t.size, *t.stride)):
        return None
    described = [(str(t.device), t.dtype, t.size, t.stride) for t in layouts]
    return _digest((node.constant_args[-1], described))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
