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
from opgraft.hosts.fx.strides import memory_order
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Op, host_ids
from opgraft.ir.types import Dim, dynamic_dims

aten = torch.ops.aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")


def graft(graph: Graph, scheduled: Sequence[FusedOp[Any]]) -> None:
    grafter = _Grafter(graph)
    replaced = [node for op in scheduled for node in grafter.graft(op)]
    _erase_if_dead(graph, replaced)
    stable_topological_sort(graph)
    graph.lint()


def can_build(value: SSAValue) -> bool:
    """Whether it is a node of the graph, or a view or cast of one that needs no size as a node."""
    if host_ids(value):
        return True
    op = value.owner
    if isinstance(op, core.Reshape):
        return dynamic_dims(op.type.shape) <= 1 and can_build(op.input)
    return isinstance(op, core.Cast | core.Transpose | core.Slice) and can_build(op.input)


class _Grafter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = {node.name: node for node in graph.nodes}
        self.positions = {name: position for position, name in enumerate(self.nodes)}
        self.emitted: dict[SSAValue, Any] = {}
        self.provenance: dict[str, Any] = {}
        self.fake_mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])

    def graft(self, op: FusedOp[Any]) -> list[Node]:
        """Returns the nodes that `op` replaced."""
        ids = [id_ for result in op.results for id_ in host_ids(result)]
        replaced = [self.nodes[id_] for id_ in ids]
        last = self.nodes[max(ids, key=self.positions.__getitem__)]
        self.provenance = {key: last.meta[key] for key in _PROVENANCE if key in last.meta}
        # Ahead of every reader, so that no node with an effect has to move.
        with self.graph.inserting_before(self.nodes[min(ids, key=self.positions.__getitem__)]):
            target = getattr(torch.ops.opgraft, op.pattern()).default
            results = self._call(target, self._operands(op), op.spec())
            for index, result in enumerate(op.results):
                first, *equal = host_ids(result)
                node = self._call(operator.getitem, results, index)
                self._replace(first, self._laid_out_like(first, node))
                # These were separate tensors. Inductor drops a copy wherever nobody can tell.
                for id_ in equal:
                    self._replace(
                        id_, self._laid_out_like(id_, self._call(aten.clone.default, node))
                    )
        return replaced

    def _laid_out_like(self, id_: str, node: Node) -> Node:
        """Later nodes may rely on the traced strides. Inductor copies only for those that do."""
        order = memory_order(self.nodes[id_].meta["val"])
        if order == sorted(order):
            return node
        permuted = self._call(aten.permute.default, node, order)
        copy = self._call(aten.clone.default, permuted, memory_format=torch.contiguous_format)
        return self._call(aten.permute.default, copy, sorted(order, key=order.__getitem__))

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
            self.emitted[value] = emit(op, operands, self._call, _size_or_inferred)
        return self.emitted[value]

    def _call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        with self.fake_mode or contextlib.nullcontext():
            value = target(*map_arg(args, lambda argument: argument.meta["val"]), **kwargs)
        node.meta.update(self.provenance, val=value)
        return node

    def _replace(self, id_: str, node: Node) -> None:
        self.nodes[id_].replace_all_uses_with(node)
        self.nodes[id_] = node


def _size_or_inferred(dim: Dim) -> int:
    return dim if isinstance(dim, int) else -1


def _erase_if_dead(graph: Graph, nodes: list[Node]) -> None:
    """Touches only what fed `nodes`: other unused nodes may be there for their effects."""
    while nodes:
        node = nodes.pop()
        if not (node._erased or node.users or node.op != "call_function" or node.is_impure()):
            nodes += node.all_input_nodes
            graph.erase_node(node)
