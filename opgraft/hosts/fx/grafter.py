"""Puts scheduled ops into the FX graph that they were imported from."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch._guards import detect_fake_mode
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg
from xdsl.ir import SSAValue

from opgraft.hosts.fx.emitter import emit
from opgraft.hosts.fx.types import dim_of
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Op, host_ids
from opgraft.ir.types import Dim

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")


def graft(graph: Graph, scheduled: Sequence[FusedOp[Any]]) -> None:
    grafter = _Grafter(graph)
    replaced = [node for op in scheduled for node in grafter.graft(op)]
    _erase_if_dead(graph, replaced)
    stable_topological_sort(graph)
    graph.lint()


class _Grafter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = {node.name: node for node in graph.nodes}
        self.positions = {name: position for position, name in enumerate(self.nodes)}
        self.emitted: dict[SSAValue, Any] = {}
        self.provenance: dict[str, Any] = {}
        values = [(node, node.meta.get("val")) for node in reversed(graph.nodes)]
        self.sizes = {dim_of(v): node for node, v in values if isinstance(v, torch.SymInt)}
        self.fake_mode = detect_fake_mode([value for _, value in values])

    def graft(self, op: FusedOp[Any]) -> list[Node]:
        """Returns the nodes that `op` replaced."""
        ids = [id_ for result in op.results for id_ in host_ids(result)]
        replaced = [self.nodes[id_] for id_ in ids]
        last = self.nodes[max(ids, key=self.positions.__getitem__)]
        self.provenance = {key: last.meta[key] for key in _PROVENANCE if key in last.meta}
        with self.graph.inserting_before(last):
            target = getattr(torch.ops.opgraft, op.pattern()).default
            results = self._call(target, self._operands(op), op.spec())
            for index, result in enumerate(op.results):
                first, *equal = host_ids(result)
                node = self._call(operator.getitem, results, index)
                self._replace(first, node)
                # These were separate tensors. Inductor drops a copy wherever nobody can tell.
                for id_ in equal:
                    self._replace(id_, self._call(torch.ops.aten.clone.default, node))
        return replaced

    def _operands(self, op: FusedOp[Any]) -> list[Node]:
        """torch lets a CPU scalar join tensors on any device. A kernel does not."""
        operands = [self._node(operand) for operand in op.operands]
        device = operands[0].meta["val"].device
        move = torch.ops.prims.device_put.default
        return [
            node if node.meta["val"].device == device else self._call(move, node, device, True)
            for node in operands
        ]

    def _node(self, value: SSAValue) -> Any:
        if ids := host_ids(value):
            return self.nodes[ids[0]]
        if value not in self.emitted:
            op = cast(Op[Any], value.owner)
            operands = [self._node(operand) for operand in op.operands]
            self.emitted[value] = emit(op, operands, self._call, self._size)
        return self.emitted[value]

    def _size(self, dim: Dim) -> Node | int:
        """A dynamic dim without a node was the -1 of the reshape that it came from."""
        return dim if isinstance(dim, int) else self.sizes.get(dim, -1)

    def _call(self, target: Callable[..., Any], *args: Any) -> Node:
        node = self.graph.call_function(target, args)
        with self.fake_mode or contextlib.nullcontext():
            value = target(*map_arg(args, lambda argument: argument.meta["val"]))
        node.meta.update(self.provenance, val=value)
        return node

    def _replace(self, id_: str, node: Node) -> None:
        self.nodes[id_].replace_all_uses_with(node)
        self.nodes[id_] = node


def _erase_if_dead(graph: Graph, nodes: list[Node]) -> None:
    """Touches only what fed `nodes`: other unused nodes may be there for their effects."""
    while nodes:
        node = nodes.pop()
        if not (node._erased or node.users or node.op != "call_function" or node.is_impure()):
            nodes += node.all_input_nodes
            graph.erase_node(node)
