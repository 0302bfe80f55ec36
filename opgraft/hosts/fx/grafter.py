"""Puts scheduled ops into the FX graph that they were imported from."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node, map_arg
from xdsl.ir import SSAValue

from opgraft.hosts.fx.attention import is_pure
from opgraft.hosts.fx.emitter import emit
from opgraft.hosts.fx.internals import detect_fake_mode, is_erased, stable_topological_sort
from opgraft.hosts.fx.sizes import memory_order
from opgraft.hosts.fx.types import dim_of, ir_type, shape_of
from opgraft.ir import core
from opgraft.ir.fused import FusedOp
from opgraft.ir.op import Op, host_ids
from opgraft.ir.types import Dim, Shape, type_of

aten = torch.ops.aten

PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node", "custom")
"""`custom` holds the stream."""


class Graft(NamedTuple):
    op: FusedOp[Any]
    call: Node
    replacements: dict[str, tuple[int, Node]]
    """For each node that it replaced, by name: the index of its result, and the new node."""


def graft(graph: Graph, scheduled: Sequence[FusedOp[Any]], fallback: bool) -> list[Graft]:
    """`fallback` goes into each call's spec."""
    grafter = _Grafter(graph, fallback)
    grafts = [grafter.graft(op) for op in scheduled]
    erase_if_dead(graph, grafter.replaced)
    stable_topological_sort(graph)
    graph.lint()
    return grafts


def can_build(value: SSAValue, known: Collection[Dim]) -> bool:
    """Whether it is a node of the graph, or a light op on such. `known` sizes are inputs."""
    if host_ids(value):
        return True
    op = value.owner
    if isinstance(op, core.Reshape) and not can_reshape(
        type_of(op.input).shape, op.type.shape, known
    ):
        return False
    is_light = isinstance(op, core.ViewOrCast | core.Gather | core.Mul)
    return is_light and all(can_build(own, known) for own in cast(Op[Any], op).operands)


def can_reshape(source: Shape, shape: Shape, known: Collection[Dim]) -> bool:
    """torch infers one size. We must have a node for each other dynamic one."""
    return sum(isinstance(d, str) and d not in source and d not in known for d in shape) <= 1


def size_inputs(graph: Graph) -> dict[Dim, Node]:
    """An exported graph has none, and reads them off its input tensors."""
    read = graph.find_nodes(op="call_function", target=aten.sym_size.int)
    nodes = [node for node in read if node.all_input_nodes[0].op == "placeholder"]
    inputs = {node: node.meta.get("val") for node in (*nodes, *graph.find_nodes(op="placeholder"))}
    return {dim_of(size): node for node, size in inputs.items() if isinstance(size, torch.SymInt)}


class _Grafter:
    def __init__(self, graph: Graph, fallback: bool) -> None:
        self.graph, self.fallback = graph, fallback
        self.replaced: list[Node] = []
        self.nodes = {node.name: node for node in graph.nodes}
        self.positions = {name: position for position, name in enumerate(self.nodes)}
        self.sizes = size_inputs(graph)
        self.emitted: dict[SSAValue, Any] = {}
        self.provenance: dict[str, Any] = {}
        self.fake_mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])

    def graft(self, op: FusedOp[Any]) -> Graft:
        ids = [id_ for result in op.results for id_ in host_ids(result)]
        replacements = {}
        last = self.nodes[max(ids, key=self.positions.__getitem__)]
        self.provenance = {key: last.meta[key] for key in PROVENANCE if key in last.meta}
        # Ahead of every reader, so that no node with an effect has to move.
        with self.graph.inserting_before(self.nodes[min(ids, key=self.positions.__getitem__)]):
            target = getattr(torch.ops.opgraft, op.pattern()).default
            orders = [self._order(result) for result in op.results] if op.strided else []
            results = self._call(target, self._operands(op, last), op.spec(orders, self.fallback))
            for index, result in enumerate(op.results):
                self.emitted[result] = node = self._call(operator.getitem, results, index)
                for position, id_ in enumerate(host_ids(result)):
                    # These were separate tensors. Inductor drops a copy wherever nobody can tell.
                    own = self._call(aten.clone.default, node) if position else node
                    self._replace(id_, self._in_traced_layout(id_, own, type_of(result).shape))
                    replacements[id_] = index, self.nodes[id_]
        return Graft(op, results, replacements)

    def _order(self, result: SSAValue) -> list[int]:
        traced, type_ = self.nodes[host_ids(result)[0]], type_of(result)
        return (
            memory_order(traced.meta["val"]) if ir_type(traced) == type_ else [*range(type_.rank)]
        )

    def _in_traced_layout(self, id_: str, node: Node, shape: Shape) -> Node:
        """Later nodes may rely on the traced strides. Inductor copies only for those that do."""
        if shape != shape_of(self.nodes[id_]):
            node = self._reshaped(node, shape_of(self.nodes[id_]))
        order = memory_order(self.nodes[id_].meta["val"])
        if order == memory_order(node.meta["val"]):
            return node
        permuted = self._call(aten.permute.default, node, order)
        copy = self._call(aten.clone.default, permuted, memory_format=torch.contiguous_format)
        return self._call(aten.permute.default, copy, sorted(order, key=order.__getitem__))

    def _reshaped(self, node: Node, shape: Shape) -> Node:
        source = shape_of(node)

        def size(dim: Dim) -> int | Node:
            if isinstance(dim, int):
                return dim
            if dim not in self.sizes and dim in source:
                return self._call(aten.sym_size.int, node, source.index(dim))
            return self.sizes.get(dim, -1)

        return (
            node if source == shape else self._call(aten.reshape.default, node, [*map(size, shape)])
        )

    def _operands(self, op: FusedOp[Any], result: Node) -> list[Node]:
        """torch lets a CPU scalar join tensors on any device. A kernel does not."""
        operands = [self._node(operand) for operand in op.operands]
        device = result.meta["val"].device
        move = torch.ops.prims.device_put.default
        return [
            node if node.meta["val"].device == device else self._call(move, node, device, True)
            for node in operands
        ]

    def _node(self, value: SSAValue) -> Any:
        if value in self.emitted:
            return self.emitted[value]
        op, shape = cast(Op[Any], value.owner), type_of(value).shape
        if ids := host_ids(value):
            return self._reshaped(self.nodes[ids[0]], shape)
        operands = [self._node(operand) for operand in op.operands]
        if isinstance(op, core.Reshape):
            self.emitted[value] = self._reshaped(operands[0], shape)
        else:
            self.emitted[value] = emit(op, operands, self._call, int)
        return self.emitted[value]

    def _call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        with self.fake_mode or contextlib.nullcontext():
            value = target(*map_arg(args, lambda argument: argument.meta["val"]), **kwargs)
        node.meta.update(self.provenance, val=value)
        return node

    def _replace(self, id_: str, node: Node) -> None:
        self.replaced.append(self.nodes[id_])
        self.nodes[id_].replace_all_uses_with(node)
        self.nodes[id_] = node


def erase_if_dead(graph: Graph, nodes: list[Node]) -> None:
    """Touches only what fed `nodes`: other unused nodes may be there for their effects."""
    while nodes:
        node = nodes.pop()
        if not (is_erased(node) or node.users) and node.op == "call_function" and is_pure(node):
            nodes += node.all_input_nodes
            graph.erase_node(node)
