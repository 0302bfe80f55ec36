"""One graph of an ONNX model as the pipeline sees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from msgspec.structs import replace
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from opgraft.hosts.onnx import cleanup, nodes
from opgraft.hosts.onnx.attention import ATTENTION
from opgraft.hosts.onnx.call import Reader
from opgraft.hosts.onnx.composites import COMPOSITES, STANDARD
from opgraft.hosts.onnx.emitter import WRITABLE
from opgraft.hosts.onnx.grafter import Grafter, Scope, given_shape, our_node
from opgraft.hosts.onnx.importer import Importer
from opgraft.hosts.onnx.nodes import kind_of, reads
from opgraft.hosts.onnx.quantised import QUANTISED
from opgraft.hosts.onnx.readers import READERS
from opgraft.hosts.onnx.writer import can_reshape
from opgraft.ir import core
from opgraft.ir.fused import FusedOp, scheduled_ops
from opgraft.ir.fused.linear import Layers
from opgraft.ir.host import Constant, Host, Location
from opgraft.ir.op import host_ids
from opgraft.ir.types import KERNEL_DTYPES, TensorType, type_of
from opgraft.ir.weights import Quantised

_INSIDE_A_NODE = "its result exists only inside a node that stays"


class OnnxHost(Host):
    framework, node_by_node = "onnxruntime", True
    readers: Mapping[str, Reader] = {**READERS, **COMPOSITES, **STANDARD, **QUANTISED}

    def __init__(self, scope: Scope, kernels: str) -> None:
        """`kernels` is the family that the target runs."""
        self.scope, self.kernels = scope, kernels
        self._nodes = list(scope.graph)
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self.removed: list[ir.Node] = []
        self.grafts: dict[FusedOp[Any], ir.Node] = {}
        self._origins: dict[str, ir.Node | None] = {}
        self._imported: set[ir.Node] = set()

    def node_type(self, op: FusedOp[Any]) -> str | None:
        return self.grafts[op].op_type if op in self.grafts else None

    def import_graph(self) -> ModuleOp:
        scope = self.scope
        # A model's own function may have the name of an op that we know.
        shadowed = {f"{domain}.{name}".lstrip(".") for domain, name, _ in scope.model.functions}
        known = {**self.readers, **(ATTENTION if self.node_by_node and not self.own_ops else {})}
        readers = {kind: reader for kind, reader in known.items() if kind not in shadowed}
        importer = Importer(scope, readers)
        module, self._imported = importer.run(), importer.imported
        for value, result in importer.values.items():
            id_ = str(value.name)
            scope.values[id_], self._origins[id_] = value, value.producer()
            if isinstance(result.type, TensorType):
                scope.host_shapes[id_] = result.type.shape
        return module

    def graft(self, module: ModuleOp) -> None:
        scope, grafter = self.scope, Grafter(self.scope)
        grafted = {}
        for op in scheduled_ops(module):
            grafted[op] = self.nodes_for(grafter, op)
            grafter.graft(op, grafted[op])
        added = [value for node in scope.added for value in node.outputs]
        cleanup.replace_all_uses(grafter.replacements, scope.graph)
        self.removed = cleanup.remove_dead([*grafter.replacements, *added])
        if grafted:
            released = cleanup.release_shapes(
                self._nodes, self._imported, scope.shapes, scope.writer
            )
            self.removed += cleanup.remove_dead(released)
        gone = set(self.removed)
        for op, results in grafted.items():
            if all(value.producer() in gone for value in results):
                op.schedule = None
                op.remarks = tuple(replace(r, reason=_INSIDE_A_NODE) for r in op.site_remarks())
            elif (node := results[0].producer()) is not None:
                self.grafts[op] = node

    def nodes_for(self, grafter: Grafter, op: FusedOp[Any]) -> Sequence[ir.Value]:
        return our_node(grafter, op)

    def locate(self, host_id: str) -> Location:
        return nodes.locate(self._origins[host_id], host_id)

    def constant(self, value: SSAValue) -> Constant | None:
        view = self.scope.view_of(value) if type_of(value).dtype in KERNEL_DTYPES else None
        return self.scope.weights.describe(view.root) if view else None

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        if self.kernels != "cpu":
            return (
                "our onnxruntime kernels run on CPUs only. For other providers, "
                "--standard-ops writes RMSNormalization and RotaryEmbedding, "
                "and `opgraft emit` a target's own kernels"
            )
        return self.mismatch(op)

    def mismatch(self, op: FusedOp[Any]) -> str | None:
        """Why no node at all could take the op's place."""
        if holder := self.scope.closed_by:
            return f"it is in the body of a {holder}, and only If, Loop and Scan take our nodes"
        if not all(map(self._can_write, op.operands)):
            return "an operand of it cannot be computed from the graph's values"
        for result in op.results:
            shapes = (self.scope.host_shapes[id_] for id_ in host_ids(result))
            if not all(can_reshape(given_shape(op, result, shape), shape) for shape in shapes):
                return "it is reshaped to several sizes that the graph computes"
        if len(op.results) == 1:
            return None
        results = [self.scope.values[id_] for result in op.results for id_ in host_ids(result)]
        if not op.checks_sizes and not self.scope.shapes.share_sizes(results):
            return "its results may differ in a dynamic size"
        if self._needs_own_result(op, set(results)):
            return "one of its operands is shaped after one of its results"
        return None

    def _can_write(self, value: SSAValue) -> bool:
        op, shape = value.owner, type_of(value).shape
        if ids := host_ids(value):
            return can_reshape(self.scope.host_shapes[ids[0]], shape)
        if isinstance(op, core.Reshape) and not can_reshape(type_of(op.input).shape, shape):
            return False
        return isinstance(op, WRITABLE) and all(map(self._can_write, op.operands))

    def _needs_own_result(self, op: FusedOp[Any], results: set[ir.Value]) -> bool:
        """The IR does not show what a node reads only to learn a size."""
        first = min((self._position(value) for value in results), default=0)
        pending, seen = [v for operand in op.operands for v in self._host_values(operand)], set()
        while pending:
            value = pending.pop()
            if value in results:
                return True
            node = value.producer()
            if node is not None and node not in seen and self._position(value) >= first:
                seen.add(node)
                pending += reads(node)
        return False

    def _host_values(self, value: SSAValue) -> Iterator[ir.Value]:
        """The nearest host values that `value` is computed from."""
        if ids := host_ids(value):
            yield self.scope.values[ids[0]]
        elif isinstance(value.owner, Operation):
            for operand in value.owner.operands:
                yield from self._host_values(operand)

    def _position(self, value: ir.Value) -> int:
        node = value.producer()
        if node is None or node.graph is not self.scope.graph or kind_of(node) == "Constant":
            return -1
        return self._positions.get(node, len(self._nodes))


class ExportHost(OnnxHost):
    """For a graph that is bound for another runtime, so its weights stay as they are."""

    framework, node_by_node, cuda_graphs = "the runtime", False, True

    def constant(self, value: SSAValue) -> None:
        return None

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        layers = op.attrs.layers if isinstance(op, Layers) else ()
        if any(isinstance(layer.format, Quantised) for layer in layers):
            return "in an ONNX file, only our library for onnxruntime runs a quantised layer"
        return super().obstacle(op)
