"""What Inductor knows about one of our calls while it writes the code around it."""

from __future__ import annotations

import hashlib
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch._inductor.ir import FallbackKernel
from torch._inductor.virtualized import V

from opgraft.hosts.fx.barriers import has_streams
from opgraft.ir.fused import FUSED_OPS
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.runtime.specs import decode

_LOAD_EARLY = ("linear", "gated_mlp")
_ALIGNS_LATE = torch.__version__ >= "2.12.0.dev0"
"""After torch 2.11, a misaligned argument may be copied just before its first use."""

_waited: WeakKeyDictionary[object, set[object] | None] = WeakKeyDictionary()
"""For each generated function, the devices on which one of its calls has waited for all before.

None for a function with streams.
"""


def has_settled_weights(pattern: str, node: FallbackKernel) -> bool:
    """Whether they may be loaded while earlier kernels run. Ask once for each call, in order.

    The first such call in a function waits for all that came before it, such as an optimizer's
    step, and lets no kernel start until then. After that, only this graph could write a weight.
    That wait holds within one stream, so a graph that names any stream loads nothing early.
    """
    if pattern not in _LOAD_EARLY:
        return False
    graph, kind, inputs = V.graph, FUSED_OPS[pattern], list[Any](node.inputs)
    attrs = cast(LinearAttrs, decode(kind, node.constant_args[-1])[0])
    named = dict(zip(kind.operand_names(attrs), inputs, strict=True))
    early = {"norm_weight", *(names.weight for names in attrs.names)}
    weights = {operand.get_name() for name, operand in named.items() if name in early}
    written = {*graph.mutated_inputs, *graph.mutated_buffers}
    if _ALIGNS_LATE:
        written |= {graph.graph_input_names[index] for index in graph.inputs_to_check or ()}
    if graph.wrapper_code not in _waited:
        _waited[graph.wrapper_code] = None if has_streams(graph.graph) else set()
    if (waited := _waited[graph.wrapper_code]) is None:
        return False
    are_inputs = weights <= {*graph.graph_inputs, *graph.constants} - written
    settled = node.get_device() in waited and are_inputs
    if all(graph.sizevars.statically_known_gt(operand.get_numel(), 0) for operand in inputs):
        waited.add(node.get_device())
    return settled


def layouts_digest(node: FallbackKernel) -> str | None:
    """Of its spec, sizes and strides. None if those may change between calls."""
    layouts = [operand.get_layout() for operand in list[Any](node.inputs)]
    if any(getattr(n, "free_symbols", ()) for t in layouts for n in (*t.size, *t.stride)):
        return None
    described = [(str(t.device), t.dtype, t.size, t.stride) for t in layouts]
    return hashlib.sha256(repr((node.constant_args[-1], described)).encode()).hexdigest()[:32]
