"""What a fused op costs as one call."""

from __future__ import annotations

import math
from typing import Any

from xdsl.ir import SSAValue

from opgraft.declarations.kernel import kernel_for
from opgraft.declarations.problem import Sizes as CallSizes
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.schedule import Storage
from opgraft.ir.types import element_bytes, type_of
from opgraft.ir.weights import Panels
from opgraft.lowering.roofline import Arithmetic, arithmetic_of, suits_matrix_units
from opgraft.report.before import bytes_read
from opgraft.report.figures import Work
from opgraft.report.sizes import Sizes
from opgraft.report.snapshot import Snapshot
from opgraft.targets.schema import Target


class FusedCalls:
    def __init__(self, lowered: Snapshot, target: Target, sizes: Sizes) -> None:
        self._lowered, self._target, self._sizes = lowered, target, sizes
        self._expansions: dict[object, tuple[Arithmetic, int]] = {}

    def work(self, op: FusedOp[Any]) -> Work:
        (products, elementwise), written = self._from_expansion(op)
        stored = {s.operand: s for s in op.schedule.storage} if op.schedule else {}
        reads = {value: stored.get(name) for name, value in op.named_operands.items()}
        moved = written + sum(self._read(*operand) for operand in reads.items())
        on_matrix_units = bool(products) and suits_matrix_units(op, self._target)
        return Work(moved, products or elementwise, on_matrix_units)

    def launches(self, op: FusedOp[Any]) -> int:
        if not op.schedule or not op.schedule.variants:
            return 1
        size, tokens = self._sizes.of, math.prod(map(self._sizes.of, op.token_dims))
        shapes = {name: [*map(size, type_of(v).shape)] for name, v in op.named_operands.items()}
        kernel = kernel_for(op.schedule.kernels, op.pattern(), op.schedule.variant_for(tokens))
        return len(kernel.launches(CallSizes(op.attrs, shapes, tokens)))

    def _read(self, value: SSAValue, storage: Storage | None) -> int:
        if not storage:
            return bytes_read(value, self._lowered, self._sizes)
        shape = [*map(self._sizes.of, type_of(value).shape)]
        padded = Panels.of(shape, storage.panels).stored_shape if storage.panels else shape
        return math.prod(padded) * element_bytes(storage.dtype)

    def _from_expansion(self, op: FusedOp[Any]) -> tuple[Arithmetic, int]:
        """Its arithmetic and the bytes that it writes. Layers repeat, so each is expanded once."""
        key = op.name, repr(op.attrs), *op.operand_types
        if key not in self._expansions:
            with op.expanded() as (ops, results):
                fresh = len(results) - len(op.updates)
                parts = [*results[:fresh], *map(_updated_part, results[fresh:])]
                written = sum(map(self._sizes.bytes, parts))
                self._expansions[key] = arithmetic_of(ops, self._sizes.of), written
        return self._expansions[key]


def _updated_part(result: SSAValue) -> SSAValue:
    op = result.owner
    return op.operands[-1] if isinstance(op, core.Put | core.Scatter) else result
