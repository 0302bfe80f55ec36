"""An FX graph as the pipeline sees it."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, GraphModule
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opgraft.hosts.fx import grafter, importer, locations, sizes
from opgraft.hosts.fx.in_place import are_unaliased
from opgraft.hosts.fx.sizes import TracedSizes
from opgraft.hosts.fx.types import shape_of
from opgraft.ir import core
from opgraft.ir.fused import FusedOp, scheduled_ops
from opgraft.ir.host import Host, Location
from opgraft.ir.op import host_ids
from opgraft.ir.types import type_of


class FxHost(TracedSizes, Host):
    calls_python = True

    def __init__(
        self,
        graph: Graph,
        *,
        device_type: str | None,
        cuda_graphs: bool,
        fallback: bool = False,
        may_guard: bool = True,
    ) -> None:
        """The target's kernels run on `device_type`. None plans for it, and grafts nothing."""
        super().__init__(graph, may_guard)
        self.fallback, self.grafts = fallback, list[grafter.Graft]()
        self.graph, self.device_type, self.cuda_graphs = graph, device_type, cuda_graphs
        self.nodes = {node.name: node for node in graph.nodes}
        # Found now, since a node that a graft erases forgets its arguments.
        self._origins = {name: locations.origin_of(node) for name, node in self.nodes.items()}
        self.known_sizes = grafter.size_inputs(graph)

    def import_graph(self) -> ModuleOp:
        return importer.import_graph(self.graph)

    def graft(self, module: ModuleOp) -> None:
        if self.device_type and (scheduled := scheduled_ops(module)):
            self.grafts = grafter.graft(self.graph, scheduled, self.fallback)
        self.guard_counts()

    def locate(self, host_id: str) -> Location:
        return locations.locate(self._origins[host_id])

    def is_from_transformers(self) -> bool:
        return "transformers" in locations.packages_of(self.nodes.values())

    def contiguous_axis(self, value: SSAValue) -> int | None:
        ids, op = host_ids(value), value.owner
        if ids and shape_of(self.nodes[ids[0]]) == type_of(value).shape:
            return sizes.contiguous_axis(self.nodes[ids[0]].meta["val"])
        if isinstance(op, core.Slice):
            axis = self.contiguous_axis(op.input)
            return None if axis == op.attrs.axis and op.attrs.step > 1 else axis
        return super().contiguous_axis(value)

    def reorders_result(self, op: FusedOp[Any]) -> bool:
        traced = (self.nodes[id_].meta["val"] for result in op.results for id_ in host_ids(result))
        return any(order != sorted(order) for order in map(sizes.memory_order, traced))

    def copies_to_update(self, op: FusedOp[Any]) -> bool:
        ids = [host_ids(op.named_operands[name]) for name in op.updates.values()]
        return not (all(ids) and are_unaliased([self.nodes[first] for first, *_ in ids]))

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        can_build = all(grafter.can_build(value, self.known_sizes) for value in op.operands)
        if not (can_build and all(map(host_ids, op.results))):
            return "an operand or result of it exists only inside one of torch's ops"
        for value in (*op.operands, *op.results):
            shapes = [(type_of(value).shape, shape_of(self.nodes[id_])) for id_ in host_ids(value)]
            if not all(
                grafter.can_reshape(ours, theirs, self.known_sizes)
                and grafter.can_reshape(theirs, ours, self.known_sizes)
                for ours, theirs in shapes
            ):
                return "it is reshaped to several sizes that the graph computes"
        device = self.nodes[host_ids(op.result)[0]].meta["val"].device
        if self.device_type not in (None, device.type):
            return f"its tensors are on {device.type}, and the target runs on {self.device_type}"
        return None


def parts_of(module: GraphModule) -> list[GraphModule]:
    """Itself, and the branches and bodies inside it."""
    return [child for child in module.modules() if isinstance(child, GraphModule)]
