"""Digests of what a graph computes, and of its constants. Names and order make no difference."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx import tensors
from opgraft.hosts.onnx.nodes import ONNX_DTYPES, all_nodes, constant_tensor, graph_of, kind_of
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.ir.types import KERNEL_DTYPES

Outer = Callable[[ir.Value], bytes]
"""Gives the digest of a value that the graph reads and does not define."""
_FLOATS = [ONNX_DTYPES[name] for name in KERNEL_DTYPES]


def of_outputs(model: ir.Model, names: Mapping[str, str]) -> dict[str, bytes]:
    """`names` gives each input that is fed the name that it goes by in both models."""
    inputs = [
        _digest(names[str(v.name)]) if v.name in names else _of_tensor(v.const_value)
        for v in model.graph.inputs
    ]
    digests = _walk(model, model.graph, inputs, lambda value: b"")
    return dict(zip((str(value.name) for value in model.graph.outputs), digests, strict=True))


def of_body(model: ir.Model, graph: ir.Graph, outer: Outer, level: int = 0) -> bytes:
    inputs = [_digest(level, index) for index in range(len(graph.inputs))]
    return _digest(*_walk(model, graph, inputs, outer, level))


def of_array(array: Any) -> bytes:
    array = np.asarray(array)
    content = repr(array.tolist()).encode() if array.dtype.kind in "OSU" else array.tobytes()
    return _digest(array.dtype.name, array.shape, hashlib.sha256(content).digest())


def _walk(
    model: ir.Model, graph: ir.Graph, inputs: list[bytes], outer: Outer, level: int = 0
) -> list[bytes]:
    known = dict(zip(graph.inputs, inputs, strict=True))

    def of(value: ir.Value | None) -> bytes:
        if value is not None and value not in known:
            is_own = graph_of(value) is graph
            known[value] = _of_tensor(constant_tensor(value)) if is_own else outer(value)
        return b"" if value is None else known[value]

    def of_attribute(attr: ir.Attr) -> object:
        if attr.is_ref():
            return attr.ref_attr_name
        parts = attr.value if attr.type.name in ("GRAPHS", "TENSORS") else [attr.value]
        if attr.type.name.startswith("GRAPH"):
            return [of_body(model, body, of, level + 1) for body in parts]
        return [*map(_of_tensor, parts)] if attr.type.name.startswith("TENSOR") else attr.value

    for node in graph:
        if constant_tensor(node.outputs[0] if node.outputs else None) is not None:
            continue
        op: object = (node.domain, node.op_type, model.opset_imports.get(node.domain))
        if (function := model.functions.get(node.op_identifier())) is not None:
            defaults = [(name, of_attribute(attr)) for name, attr in function.attributes.items()]
            op = defaults, of_body(model, function.graph, outer, level + 1)
        attributes = [
            (name, of_attribute(node.attributes[name])) for name in sorted(node.attributes)
        ]
        call = _digest(op, attributes, *map(of, node.inputs))
        known.update((value, _digest(call, index)) for index, value in enumerate(node.outputs))
    return [*map(of, graph.outputs)]


def _of_tensor(tensor: ir.TensorProtocol | None) -> bytes:
    return b"" if tensor is None else of_array(tensor.numpy())


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def may_hold_folded_roundings(original: ir.Model, other: ir.Model) -> bool:
    """Whether constant folding may have stored in 16 bits a value that the original computes.

    The two then rightly differ even in float64. Our own nodes are checked one by one.
    """
    if DOMAIN in other.opset_imports:
        return True
    if _ops(original) == _ops(other):
        return False  # Folding removes nodes.
    known = {0, *map(fingerprint, _constants(original))}
    return any(fingerprint(t) not in known and _fits_16_bits(t) for t in _constants(other))


def _ops(model: ir.Model) -> Counter[str]:
    return Counter(kind for kind in map(kind_of, all_nodes(model)) if kind != "Constant")


def _constants(model: ir.Model) -> list[ir.TensorProtocol]:
    return [tensor for tensor in tensors.all_tensors(model) if tensor.dtype in _FLOATS]


def _flat(tensor: ir.TensorProtocol) -> tensors.Source:
    return lambda: tensors.source_of(tensor)().reshape(-1)


def fingerprint(tensor: ir.TensorProtocol) -> int:
    """The same for the same numbers, in any order and any type."""
    chunks = tensors.chunks_of(_flat(tensor))
    return sum(int(p.astype(np.float32).view(np.uint32).sum(dtype=np.uint64)) for p in chunks)


def _fits_16_bits(tensor: ir.TensorProtocol) -> bool:
    is_wide = tensor.dtype == ir.DataType.FLOAT
    return not is_wide or any(tensors.holds_exactly(_flat(tensor), t) for t in ("bf16", "fp16"))
