"""Reads a functional ATen graph into `core` ops. A node's name is its host id."""

from __future__ import annotations

from typing import Any, cast

from torch.fx import Graph, Node
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from opgraft.hosts.fx.attention import is_pure
from opgraft.hosts.fx.call import Call, NotCore
from opgraft.hosts.fx.experts import Experts
from opgraft.hosts.fx.internals import COLLECTIVES, control_deps, is_mutation_op
from opgraft.hosts.fx.kinds import Nodes
from opgraft.hosts.fx.quantised.products import Products
from opgraft.hosts.fx.readers import READERS
from opgraft.hosts.fx.types import ir_type
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Op, Remark
from opgraft.ir.types import FLOAT_DTYPES, TensorType


def import_graph(graph: Graph) -> ModuleOp:
    importer = _Importer()
    for node in graph.nodes:
        importer.add(node)
    importer.drop_absorbed()
    return ModuleOp(Region(importer.block))


class _Importer:
    def __init__(self) -> None:
        self.block = Block()
        self.build = CoreBuilder(self.block.add_op)
        self.values: dict[Node, SSAValue] = {}
        self.before_barrier: dict[Node, tuple[SSAValue, str]] = {}
        """Values from before a barrier, with what that was."""
        self.quantised = Products(self.before_barrier)
        self.experts = Experts(Nodes(self.before_barrier))
        self.stream: int | None = None
        self.pure: set[Op[Any]] = set()

    def add(self, node: Node) -> None:
        if node.op == "output":
            self.block.add_op(core.Output.of(self._inputs(node), ()))
        elif node.op != "call_function":
            self._define(node, self._input(node))
        elif barrier := barrier_at(node):
            self._define(node, self._opaque(node))
            self._hide_values(barrier)
        else:
            if stream_of(node) != self.stream:
                self.stream = stream_of(node)
                self._hide_values("a change of stream")
            self._compute(node)

    def drop_absorbed(self) -> None:
        """What reads a split, a complex product or sorted rows looks through them."""
        for op in [*reversed(self.block.ops)]:
            if (op in self.pure or isinstance(op, core.Computation)) and not op.results[0].uses:
                self.block.erase_op(op)

    def _hide_values(self, barrier: str) -> None:
        """Later ops read opaque copies, through which no pattern can look."""
        self.before_barrier |= {node: (value, barrier) for node, value in self.values.items()}
        self.values = {}

    def _compute(self, node: Node) -> None:
        try:
            self._define(node, self._core(node))
        except NotCore:
            opaque = self._opaque(node)
            opaque.remarks = self.experts.remarks(node) or self.quantised.remarks(node)
            self._define(node, opaque)
            if node.users and is_pure(node):
                self.pure.add(opaque)

    def _define(self, node: Node, op: Op[Any]) -> SSAValue:
        op.host = ((node.name,),)
        op.result.name_hint = node.name if SSAValue.is_valid_name(node.name) else None
        self.values[node] = self.build.add_op(op)
        return op.result

    def _value(self, node: Node) -> SSAValue:
        if node in self.values:
            return self.values[node]
        if node.op != "call_function":
            return self._define(node, self._input(node))
        earlier, barrier = self.before_barrier[node]
        carried = core.Opaque.of([earlier], [earlier.type], core.HostOpName(barrier))
        return self._define(node, carried)

    def _inputs(self, node: Node) -> list[SSAValue]:
        return [self._value(argument) for argument in node.all_input_nodes]

    def _input(self, node: Node) -> core.Input:
        return core.Input.of((), [ir_type(node)])

    def _opaque(self, node: Node) -> core.Opaque:
        name = getattr(node.target, "__name__", type(node.target).__name__)
        return core.Opaque.of(self._inputs(node), [ir_type(node)], core.HostOpName(name))

    def _remark(self, node: Node, remark: Remark) -> None:
        cast(Op[Any], self._value(node).owner).remarks = (remark,)

    def _core(self, node: Node) -> Op[Any]:
        result = ir_type(node)
        if not isinstance(result, TensorType):
            raise NotCore
        call = Call(self.build, self._value, node, result)
        if chosen := self.experts.read(call, self._remark):
            return chosen
        if result.dtype not in FLOAT_DTYPES:
            raise NotCore
        if product := self.quantised.read(call):
            return product
        if not (reader := READERS.get(getattr(node.target, "overloadpacket", node.target))):
            raise NotCore
        return reader(call)


def barrier_at(node: Node) -> str | None:
    """What a call is, in the user's terms, if the work on its two sides must stay there."""
    # Ranks with uneven shards may graft differently, and must still communicate in one order.
    if getattr(node.target, "namespace", None) in COLLECTIVES:
        return "a collective"
    if _orders_streams(node):
        return "a wait between streams"
    return "an in-place write" if is_mutation_op(node) else None


def has_streams(graph: Graph) -> bool:
    return any(stream_of(node) is not None or _orders_streams(node) for node in graph.nodes)


def _orders_streams(node: Node) -> bool:
    return node.target is control_deps or getattr(node.target, "namespace", None) == "streams"


def stream_of(node: Node) -> int | None:
    """Dynamo's number for the stream of a `with` block inside the compiled code."""
    stream: int | None = node.meta.get("custom", {}).get("stream")
    return stream
