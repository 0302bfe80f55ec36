"""Records a graph's IR as it goes through the pipeline, and counts the traffic of each fused op."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opgraft.declarations.kernel import kernel_for
from opgraft.declarations.problem import Sizes as CallSizes
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.base import Role
from opgraft.ir.host import Facts
from opgraft.ir.module import ops_of
from opgraft.ir.op import HostIds, Op, host_ids
from opgraft.ir.schedule import Storage
from opgraft.ir.types import KERNEL_DTYPES, Dim, TensorType, element_bytes, type_of
from opgraft.ir.weights import Panels
from opgraft.lowering.roofline import Arithmetic, arithmetic_of, suits_matrix_units
from opgraft.report import workload
from opgraft.report.figures import Call, Graph, IrPrinter, Listing, Roof, Traffic, Work
from opgraft.targets.schema import Target

_log = logging.getLogger(__name__)
_FREE = (*core.VIEWS, core.Parts, core.Constant, core.Size)
_LOOKUPS = ("embedding", "index", "index_select", "gather", "Gather", "GatherBlockQuantized")


class _Counted(NamedTuple):
    lines: list[int]
    before: Traffic
    launches: int
    work: Work
    saved_us: float
    id: str


class Recorder:
    """No step of it raises, since a fault here must not cost the graft. The page names it."""

    def __init__(self, facts: Facts, target: Target) -> None:
        self._facts, self._target, self._sizes = facts, target, Sizes(facts)
        self._imported: Snapshot | None = None
        self._printer, self._lines = IrPrinter(), list[str]()
        self._counted: dict[FusedOp[Any], _Counted] = {}
        self._failures: dict[str, None] = {}
        self._whole: dict[str, Any] = {}

    def imported(self, module: ModuleOp) -> None:
        with self._noting_failure("The graph could not be recorded"):
            self._imported, self._lines = Snapshot(module), self._printer.lines(module)

    def lowered(self, module: ModuleOp, savings: Mapping[FusedOp[Any], float]) -> None:
        """It asks the host questions, so it comes before the graft."""
        with self._noting_failure("The graph could not be counted"):
            if self._imported:
                self._count(module, self._imported, Snapshot(module), savings)

    def _count(
        self,
        module: ModuleOp,
        imported: Snapshot,
        lowered: Snapshot,
        savings: Mapping[FusedOp[Any], float],
    ) -> None:
        nodes = HostNodes(imported, lowered, self._facts, self._sizes)
        calls = FusedCalls(lowered, self._facts, self._target, self._sizes)
        fused = (op for op in module.ops if isinstance(op, FusedOp))
        # A node that both need stays in the host's graph, so it belongs to the op that is left.
        for op in sorted(fused, key=lambda op: op.schedule is not None):
            with self._noting_failure(f"A {op.pattern()} could not be counted"):
                replaced = nodes.take(op)
                lines = [imported.position[node] for node in replaced]
                traffic = nodes.traffic(replaced)
                figures = calls.launches(op), calls.work(op), savings[op], calls.id(op)
                self._counted[op] = _Counted(lines, traffic, *figures)
        works = {op: counted.work for op, counted in self._counted.items()}
        phase, tokens = workload.phase_of(module, works, self._facts)
        self._whole = {
            "phase": phase,
            "tokens": tokens,
            "bytes_read": calls.least_read(works),
            "changes": workload.changes_for(module, works, phase, self._facts, self._target),
        }

    def grafted(self, module: ModuleOp) -> Graph:
        """Its calls refer to the sites in the order of `sites_of`."""
        calls, replaced, lines, first, ir = list[Call](), [], [], 0, b""
        for line, op in enumerate(ops_of(module)):
            sites = range(first, first := first + len(op.remarks or ()))
            if isinstance(op, FusedOp) and sites and (counted := self._counted.get(op)):
                _, before, launches, work, saved_us, id_ = counted
                after = Traffic(launches, work.bytes) if op.schedule else before
                figures = before, after, work, saved_us, self._facts.node_type(op) or id_
                calls.append(Call(op.site_pattern(), tuple(sites), *figures))
                replaced.append(counted.lines)
                lines.append(line)
        with self._noting_failure("The IR could not be printed"):
            if self._imported:
                ir = Listing(self._lines, self._printer.lines(module), replaced, lines).packed()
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
            **self._whole,
        )

    @contextlib.contextmanager
    def _noting_failure(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.debug(consequence, exc_info=True)
            self._failures.setdefault(f"{consequence}. The cause is {error!r}")


class Sizes:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.dynamic: dict[str, int | None] = {}
        """Those asked for so far, each with its traced size if it has one."""

    def of(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if not isinstance(dim, str):
            return int(dim.evaluate(self.of))
        if dim not in self.dynamic:
            self.dynamic[dim] = self._facts.typical_size([dim])
        size = self.dynamic[dim]
        return 1 if size is None else int(size)

    def elements(self, value: SSAValue) -> int:
        return math.prod(map(self.of, type_of(value).shape))

    def bytes(self, value: SSAValue) -> int:
        return self.elements(value) * element_bytes(type_of(value).dtype)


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
        shares = self._shares_read(ops)
        read = round(sum(bytes_read(v, graph, self._sizes) * shares.get(v, 1) for v in reads))
        # The nodes that dequantise a weight count as one, which writes a dense copy.
        copies = [
            op.result for op in ops if isinstance(op, core.Dequantize) and not op.attrs.host_kernel
        ]
        moved = read + self._sizes.bytes(written) + 2 * sum(map(self._sizes.bytes, copies))
        return Traffic(1 + len(copies), moved)

    def _shares_read(self, ops: Sequence[Op[Any]]) -> dict[SSAValue, float]:
        """Of the tables that ids pick from."""
        shares = {}
        for op in ops:
            if isinstance(op, core.IndexedMatmul | core.Take):
                table, ids = self._imported.operands[op][-2:]
                share = self._sizes.elements(ids) / max(self._sizes.of(type_of(table).shape[0]), 1)
                while not self._imported.is_host_value(table) and isinstance(table.owner, _FREE):
                    table = self._imported.operands[owner(table)][0]
                shares[table] = min(share, 1)
        return shares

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


class FusedCalls:
    def __init__(self, lowered: Snapshot, facts: Facts, target: Target, sizes: Sizes) -> None:
        self._lowered, self._facts, self._target, self._sizes = lowered, facts, target, sizes
        self._expansions: dict[object, tuple[Arithmetic, int]] = {}

    def work(self, op: FusedOp[Any]) -> Work:
        (products, elementwise), written = self._from_expansion(op)
        moved = written + round(sum(self._reads(op).values()))
        weights = round(sum(self._reads(op, "weight").values()))
        on_matrix_units = bool(products) and suits_matrix_units(op, self._target)
        return Work(moved, products or elementwise, on_matrix_units, weights)

    def id(self, op: FusedOp[Any]) -> str:
        return op.call_id(
            op.attrs, [[*map(self._sizes.of, t.shape)] for t in map(type_of, op.operands)]
        )

    def least_read(self, works: Mapping[FusedOp[Any], Work]) -> int:
        """Each input is read once, and a weight by each call. A lookup reads next to nothing."""
        weights = [value for op in works for value in self._reads(op, "weight")]
        counted = set(self._lowered.leading_to(weights, lambda value: False))
        inputs = (op for op in self._lowered.position if isinstance(op, core.Input))
        others = (op.result for op in inputs if op not in counted and _is_read_whole(op.result))
        # Not `Sizes.bytes`, which would list each input's dynamic dims among those assumed.
        types = [type_ for value in others if isinstance(type_ := value.type, TensorType)]
        sizes = ((self._facts.typical_size(t.shape) or 0) * element_bytes(t.dtype) for t in types)
        return sum(work.weights for work in works.values()) + sum(sizes)

    def _reads(self, op: FusedOp[Any], role: Role | None = None) -> dict[SSAValue, float]:
        stored = {s.operand: s for s in op.schedule.storage} if op.schedule else {}
        tokens, roles = math.prod(map(self._sizes.of, op.token_dims)), op.operand_roles(op.attrs)
        return {
            value: self._read(value, stored.get(name)) * op.share_read(name, tokens)
            for name, value in op.named_operands.items()
            if role in (None, roles[name])
        }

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


def _is_read_whole(value: SSAValue) -> bool:
    def is_lookup(op: object) -> bool:
        is_named = isinstance(op, core.Opaque) and op.attrs.op.partition(".")[0] in _LOOKUPS
        return is_named or isinstance(op, core.Take | core.Gather)

    return any(use.index or not is_lookup(use.operation) for use in value.uses)


def _updated_part(result: SSAValue) -> SSAValue:
    op = result.owner
    return op.operands[-1] if isinstance(op, core.Put | core.Scatter) else result
