"""Runs a model's grafted ONNX nodes with their target's kernels, and not in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from opgraft.declarations.kernel import kernel_for
from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.hosts.onnx.signature import Signature
from opgraft.ir.fused import FusedOp
from opgraft.runtime import launch
from opgraft.verify.torch.float64 import array_of


class NodeKernels:
    def __init__(self, grafts: Mapping[FusedOp[Any], ir.Node], device_type: str) -> None:
        self._device_type = device_type
        self._calls = {_key(node): (op, Signature.of(op), op.spec()) for op, node in grafts.items()}

    def run(self, node: ir.Node, inputs: list[Any]) -> list[Any]:
        op, signature, spec = self._calls[_key(node)]
        # Dynamic sizes of one name may broadcast.
        pairs, sizes = list(zip(signature.operands, inputs, strict=True)), dict[int | str, int]()
        for operand, array in pairs:
            named = zip(operand.shape, array.shape, strict=True)
            sizes |= {dim: size for dim, size in named if size != 1}
        tensors = [
            _tensor(array)
            .to(self._device_type, TORCH_DTYPES[operand.dtype])
            .expand([sizes.get(dim, 1) for dim in operand.shape])
            for operand, array in pairs
        ]
        return [array_of(result) for result in launch.run(op.pattern(), tensors, spec)]

    def splits_weight(self, node: ir.Node) -> bool:
        op = self._calls[_key(node)][0]
        assert op.schedule is not None
        family, variants = op.schedule.kernels, op.schedule.variants
        return any(kernel_for(family, op.pattern(), v).splits_weight for v in variants)


def _key(node: ir.Node) -> tuple[str, str | None]:
    """It stays the same when the model is saved and loaded."""
    return node.op_type, node.outputs[0].name


def _tensor(array: Any) -> torch.Tensor:
    """torch takes no bf16 array."""
    return torch.tensor(array.astype(np.float32) if array.dtype == ml_dtypes.bfloat16 else array)
