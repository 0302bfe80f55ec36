"""An FX graph as the pipeline sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opgraft.hosts.fx import grafter, importer, locations, strides
from opgraft.hosts.fx.sizes import Sizes
from opgraft.ir.fused import FusedOp, scheduled_ops
from opgraft.ir.host import Host, Location
from opgraft.ir.op import host_ids
from opgraft.ir.types import Dim


class FxHost(Host):
    def __init__(self, graph: Graph, *, device_type: str | None, replayed: bool) -> None:
        """The target's kernels run on `device_type`. None plans for it, and grafts nothing."""
        self.graph, self.device_type, self.replayed = graph, device_type, replayed
        self.nodes = {node.name: node for node in graph.nodes}
        self.sizes = Sizes(graph)

    def import_graph(self) -> ModuleOp:
        return importer.import_graph(self.graph)

    def graft(self, module: ModuleOp) -> None:
        if self.device_type and (scheduled := scheduled_ops(module)):
            grafter.graft(self.graph, scheduled)

    def locate(self, host_id: str) -> Location:
        return locations.locate(self.nodes[host_id])

    def typical_size(self, dims: Sequence[Dim]) -> int | None:
        return self.sizes.typical(dims)

    def assume_at_most(self, dims: Sequence[Dim], bound: int) -> bool:
        return self.sizes.assume_at_most(dims, bound)

    def contiguous_axis(self, value: SSAValue) -> int | None:
        if not (ids := host_ids(value)):
            return super().contiguous_axis(value)
        return strides.contiguous_axis(self.nodes[ids[0]].meta["val"])

    def reorders_result(self, op: FusedOp[Any]) -> bool:
        traced = (self.nodes[id_].meta["val"] for result in op.results for id_ in host_ids(result))
        return any(order != sorted(order) for order in map(strides.memory_order, traced))

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        if not (all(map(host_ids, op.results)) and all(map(grafter.can_build, op.operands))):
            return "an operand or result of it exists only inside one of torch's ops"
        device = self.nodes[host_ids(op.result)[0]].meta["val"].device
        if self.device_type not in (None, device.type):
            return f"its tensors are on {device.type}, and the target runs on {self.device_type}"
        return None
