"""The host's nodes that a fused op stands for, and what they cost as kernels of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Facts
from opgraft.ir.op import Op
from opgraft.ir.types import KERNEL_DTYPES, element_bytes, type_of
from opgraft.report.figures import Traffic
from opgraft.report.sizes import Sizes
from opgraft.report.snapshot import Snapshot, owner

_FREE = (*core.VIEWS, core.Parts, core.Constant, core.Size)


class HostNodes:
    def __init__(self, imported: Snapshot, lowered: Snapshot, facts: Facts, sizes: Sizes) -> None:
        self._imported, self._lowered, self._facts, self._sizes = imported, lowered, facts, sizes
        self._taken: set[Op[Any]] = set()
        self._folded: dict[SSAValue, bool] = {}

    def take(self, fused: FusedOp[Any]) -> list[Op[Any]]:
        """The imported ops that it has made dead. One that two have in common goes to the first."""
        imported, lowered = self._imported, self._lowered

        def stays(value: SSAValue) -> bool:
            op, is_alive = owner(value), any(id_ in lowered.values for id_ in imported.ids[value])
            return is_alive or op in lowered.position or op in self._taken

        ids = (id_ for result in fused.results for id_ in lowered.ids[result])
        named = (value for id_ in ids for value in imported.values[id_])
        # The op that carries a value past an in-place write has its id too.
        results = (value for value in named if owner(value) not in lowered.position)
        ops = [op for op in imported.leading_to(results, stays) if op not in self._taken]
        self._taken.update(ops)
        return ops

    def traffic(self, ops: Sequence[Op[Any]]) -> Traffic:
        ends = (op for op in ops if self._imported.is_host_value(op.result))
        return Traffic.total(map(self._node_traffic, ends))

    def _node_traffic(self, last: Op[Any]) -> Traffic:
        """One node may have become several ops, of which only the last has its name."""
        graph = self._imported
        ops = graph.leading_to([last.result], graph.is_host_value)
        if all(isinstance(op, _FREE) for op in ops) or self._is_folded(last.result):
            return Traffic()
        written: SSAValue = last.result
        if isinstance(last, core.Put | core.Scatter):
            written = graph.operands[last][-1]
        reads = {
            value
            for op in ops
            # A write into a part of a tensor is done in place.
            for value in graph.operands[op][isinstance(op, core.Put | core.Scatter) :]
            if graph.is_host_value(value)
        }
        read = sum(bytes_read(value, graph, self._sizes) for value in reads)
        return Traffic(1, read + self._sizes.bytes(written))

    def _is_folded(self, value: SSAValue) -> bool:
        """Whether it depends on constants alone, so that the host computes it once, on loading."""
        if value not in self._folded:
            op = owner(value)
            if isinstance(op, core.Input):
                is_float = op.type.dtype in KERNEL_DTYPES
                folded = is_float and self._facts.constant(value) is not None
            else:
                # Only the ops that were replaced are followed, so this never goes deep.
                is_near = op in self._taken or isinstance(op, _FREE)
                operands = map(self._is_folded, self._imported.operands[op])
                folded = is_near and isinstance(op, core.Computation) and all(operands)
            self._folded[value] = folded
        return self._folded[value]


def bytes_read(value: SSAValue, graph: Snapshot, sizes: Sizes) -> int:
    """A slice is smaller than its source, and a broadcast holds no more than its source."""
    counts, op = [sizes.elements(value)], owner(value)
    while isinstance(op, core.VIEWS):
        source = graph.operands[op][0]
        counts += [sizes.elements(source)] if isinstance(op, core.Broadcast) else []
        op = owner(source)
    if isinstance(op, core.Constant | core.Size):
        return 0
    return min(counts) * element_bytes(type_of(value).dtype)
