"""An FX graph as the pipeline sees it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opgraft.hosts.fx import grafter, importer, locations
from opgraft.hosts.fx.sizes import Sizes
from opgraft.ir.fused import FusedOp, scheduled_ops
from opgraft.ir.host import Host, Location
from opgraft.ir.op import host_ids
from opgraft.ir.types import Dim

aten = torch.ops.aten

_READ_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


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
        traced = self.nodes[ids[0]].meta["val"]
        dense = [axis for axis in range(traced.ndim) if _is_one(traced.stride(axis))]
        # A lone row has any stride, so prefer an axis that has neighbours.
        return max(dense, key=lambda axis: not _is_one(traced.size(axis)), default=None)

    def obstacle(self, op: FusedOp[Any]) -> str | None:
        if not all(map(host_ids, op.results)):
            return "its result exists only inside one of torch's ops"
        device = self.nodes[host_ids(op.result)[0]].meta["val"].device
        if self.device_type not in (None, device.type):
            return f"its tensors are on {device.type}, and the target runs on {self.device_type}"
        for node in (self.nodes[id_] for result in op.results for id_ in host_ids(result)):
            if node in self._feeding_as_strided and not _is_contiguous(node.meta["val"]):
                return "as_strided reads its result, which would get other strides"
        return None

    @functools.cached_property
    def _feeding_as_strided(self) -> set[Node]:
        """Strides carry on through elementwise ops, so every ancestor counts."""
        found: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node in found or getattr(node.target, "overloadpacket", None) in _READ_STRIDES:
                found.update(node.all_input_nodes)
        return found


def _is_one(size: int | torch.SymInt) -> bool:
    return statically_known_true(size == 1)


def _is_contiguous(tensor: torch.Tensor) -> bool:
    """Provably, and without a guard."""
    expected: Any = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (_is_one(size) or statically_known_true(stride == expected)):
            return False
        expected *= size
    return True
