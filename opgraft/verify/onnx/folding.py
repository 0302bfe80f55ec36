"""Whether an optimiser may have stored a rounded value that the original computes.

Such a model rightly differs from the original even when both run in float64.
"""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx import tensors
from opgraft.hosts.onnx.nodes import ONNX_DTYPES, all_nodes, kind_of
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.ir.types import KERNEL_DTYPES

_FLOATS = [ONNX_DTYPES[name] for name in KERNEL_DTYPES]


def may_hold_folded_roundings(original: ir.Model, other: ir.Model) -> bool:
    """Whether it has a new constant that fits 16 bits. Our own nodes are checked one by one."""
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
    pieces = tensors.pieces_of(_flat(tensor))
    return sum(int(p.astype(np.float32).view(np.uint32).sum(dtype=np.uint64)) for p in pieces)


def _fits_16_bits(tensor: ir.TensorProtocol) -> bool:
    is_wide = tensor.dtype == ir.DataType.FLOAT
    return not is_wide or any(tensors.holds_exactly(_flat(tensor), t) for t in ("bf16", "fp16"))
