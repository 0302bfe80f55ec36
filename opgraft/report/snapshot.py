"""Who read what in a module, kept while the passes edit it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opgraft.ir.module import ops_of
from opgraft.ir.op import HostIds, Op, host_ids


class Snapshot:
    def __init__(self, module: ModuleOp) -> None:
        ops = ops_of(module)
        self.position = {op: index for index, op in enumerate(ops)}
        self.operands = {op: tuple(op.operands) for op in ops}
        self.ids: dict[SSAValue, HostIds] = {r: host_ids(r) for op in ops for r in op.results}
        self.values: dict[str, list[SSAValue]] = defaultdict(list)
        for value, ids in self.ids.items():
            for id_ in ids:
                self.values[id_].append(value)

    def is_host_value(self, value: SSAValue) -> bool:
        """Any other exists only inside one of the host's nodes."""
        return bool(self.ids[value])

    def leading_to(
        self, values: Iterable[SSAValue], is_end: Callable[[SSAValue], bool]
    ) -> list[Op[Any]]:
        """The ops that compute `values` from the nearest ends, in order."""
        found, pending = set[Op[Any]](), [*map(owner, values)]
        while pending:
            if (op := pending.pop()) not in found:
                found.add(op)
                pending += (owner(value) for value in self.operands[op] if not is_end(value))
        return sorted(found, key=self.position.__getitem__)


def owner(value: SSAValue) -> Op[Any]:
    return cast(Op[Any], value.owner)
