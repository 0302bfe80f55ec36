"""Gathers a graph's figures and IR as it goes through the pipeline."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Facts
from opgraft.ir.module import ops_of
from opgraft.ir.op import Op
from opgraft.report.figures import Call, Graph, Lister, Listing, Roof, Traffic, Work
from opgraft.report.traffic import FusedCalls, HostNodes, Sizes, Snapshot
from opgraft.targets.schema import Target

_log = logging.getLogger(__name__)


class _Counted(NamedTuple):
    lines: list[int]
    before: Traffic
    launches: int
    work: Work


class Recorder:
    """No step of it raises, since a fault here must not cost the graft. The page names it."""

    def __init__(self, facts: Facts, target: Target) -> None:
        self._facts, self._target, self._sizes = facts, target, Sizes(facts)
        self._imported: Snapshot | None = None
        self._lister, self._lines = Lister(), list[str]()
        self._counted: dict[Op[Any], _Counted] = {}
        self._failures: dict[str, None] = {}

    def imported(self, module: ModuleOp) -> None:
        with self._noting_failure("The graph could not be recorded"):
            self._imported, self._lines = Snapshot(module), self._lister.lines(module)

    def lowered(self, module: ModuleOp) -> None:
        """It asks the host questions, so it comes before the graft."""
        with self._noting_failure("The graph could not be counted"):
            if self._imported:
                self._count(module, self._imported, Snapshot(module))

    def _count(self, module: ModuleOp, imported: Snapshot, lowered: Snapshot) -> None:
        nodes = HostNodes(imported, lowered, self._facts, self._sizes)
        calls = FusedCalls(lowered, self._target, self._sizes)
        fused = (op for op in module.ops if isinstance(op, FusedOp))
        # A node that both need stays in the host's graph, so it belongs to the op that is left.
        for op in sorted(fused, key=lambda op: op.schedule is not None):
            with self._noting_failure(f"A {op.pattern()} could not be counted"):
                replaced = nodes.take(op)
                lines = [imported.position[node] for node in replaced]
                traffic = nodes.traffic(replaced)
                self._counted[op] = _Counted(lines, traffic, calls.launches(op), calls.work(op))

    def grafted(self, module: ModuleOp) -> Graph:
        """Its calls refer to the sites in the order of `sites_of`."""
        calls, replaced, lines, first, ir = list[Call](), [], [], 0, b""
        for line, op in enumerate(ops_of(module)):
            sites = range(first, first := first + len(op.remarks or ()))
            if isinstance(op, FusedOp) and sites and (counted := self._counted.get(op)):
                _, before, launches, work = counted
                after = Traffic(launches, work.bytes) if op.schedule else before
                calls.append(Call(op.pattern(), tuple(sites), before, after, work))
                replaced.append(counted.lines)
                lines.append(line)
        with self._noting_failure("The IR could not be printed"):
            if self._imported:
                ir = Listing(self._lines, self._lister.lines(module), replaced, lines).packed()
        limits, dynamic = self._target.limits, self._sizes.dynamic
        return Graph(
            Roof(
                self._target.name, limits.bandwidth_gb_s, limits.matrix_tflops, limits.fp32_tflops
            ),
            calls,
            {dim: int(size) for dim, size in dynamic.items() if size is not None},
            [dim for dim, size in dynamic.items() if size is None],
            list(self._failures),
            ir,
        )

    @contextlib.contextmanager
    def _noting_failure(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.debug(consequence, exc_info=True)
            self._failures.setdefault(f"{consequence}. The cause is {error!r}")
