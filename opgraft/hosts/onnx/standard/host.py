"""A graph that takes only those ops that have a standard node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opgraft.hosts.onnx.composites import COMPOSITES
from opgraft.hosts.onnx.grafter import Grafter
from opgraft.hosts.onnx.host import OnnxHost
from opgraft.hosts.onnx.readers import READERS
from opgraft.hosts.onnx.scope import Scope
from opgraft.hosts.onnx.standard import rms_norm, rope
from opgraft.hosts.onnx.standard.columns import Columns
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.rms_norm import RmsNorm
from opgraft.ir.fused.rope import Rope

OPSET = 23


class StandardHost(OnnxHost):
    own_ops = True
    readers = READERS | COMPOSITES

    def __init__(self, scope: Scope, kernels: str) -> None:
        super().__init__(scope, kernels)
        self._columns = Columns(scope)

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        if isinstance(op, RmsNorm):
            return rms_norm.obstacle(op) or self.mismatch(op)
        if isinstance(op, Rope):
            return rope.obstacle(op, self._columns) or self.mismatch(op)
        return "there is no standard op for it"

    def nodes_for(self, grafter: Grafter, op: FusedOp[Any]) -> Sequence[ir.Value]:
        if isinstance(op, RmsNorm):
            return rms_norm.nodes_for(grafter, op)
        assert isinstance(op, Rope)
        return rope.nodes_for(grafter, op)
