"""Reads a functional ATen graph into `core` ops. A node's name is its host id."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.pattern_matcher import is_mutation_op
from torch.fx import Graph, Node
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from opgraft.hosts.fx.types import dim_of, ir_type
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Op
from opgraft.ir.types import FLOAT_DTYPES, TensorType, type_of

aten, prims = torch.ops.aten, torch.ops.prims


class _NotCore(Exception):
    """The node has an argument that its core op cannot express."""


def import_graph(graph: Graph) -> ModuleOp:
    importer = _Importer()
    for node in graph.nodes:
        importer.add(node)
    return ModuleOp(Region(importer.block))


class _Importer:
    def __init__(self) -> None:
        self.block = Block()
        self.build = CoreBuilder(self.block.add_op)
        self.values: dict[Node, SSAValue] = {}
        self.before_write: dict[Node, SSAValue] = {}

    def add(self, node: Node) -> None:
        if node.op == "output":
            self.block.add_op(core.Output.of(self._inputs(node), ()))
        elif node.op != "call_function":
            self._define(node, self._input(node))
        elif is_mutation_op(node):
            self._define(node, self._opaque(node))
            # A write may reach any earlier value, so no pattern may look through them any more.
            self.before_write |= self.values
            self.values = {}
        else:
            try:
                self._define(node, self._core(node))
            except _NotCore:
                self._define(node, self._opaque(node))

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
        earlier = self.before_write[node]
        carried = core.Opaque.of([earlier], [earlier.type], core.HostOpName("an in-place write"))
        return self._define(node, carried)

    def _inputs(self, node: Node) -> list[SSAValue]:
        return [self._value(argument) for argument in node.all_input_nodes]

    def _input(self, node: Node) -> core.Input:
        return core.Input.of((), [ir_type(node)])

    def _opaque(self, node: Node) -> core.Opaque:
        name = getattr(node.target, "__name__", type(node.target).__name__)
        return core.Opaque.of(self._inputs(node), [ir_type(node)], core.HostOpName(name))

    def _core(self, node: Node) -> Op[Any]:
        result = ir_type(node)
        reader = _READERS.get(getattr(node.target, "overloadpacket", node.target))
        if not reader or not isinstance(result, TensorType) or result.dtype not in FLOAT_DTYPES:
            raise _NotCore
        return reader(_Call(self.build, self._value, node, result))


class _Call:
    """A node whose result is a float tensor, with its arguments by their names in its schema."""

    def __init__(
        self, build: CoreBuilder, value: Callable[[Node], SSAValue], node: Node, result: TensorType
    ) -> None:
        self.build, self.value, self.node, self.result = build, value, node, result

    def argument(self, index: int) -> Any:
        if index < len(self.node.args):
            return self.node.args[index]
        declared = self.node.target._schema.arguments[index]  # type: ignore[union-attr]
        return self.node.kwargs.get(declared.name, declared.default_value)

    def tensor(self, argument: Any) -> SSAValue:
        """A float tensor as it is."""
        is_tensor = isinstance(argument, Node) and isinstance(ir_type(argument), TensorType)
        if not is_tensor or type_of(self.value(argument)).dtype not in FLOAT_DTYPES:
            raise _NotCore
        return self.value(argument)

    def promoted(self, argument: Any) -> SSAValue:
        """A float tensor or a number, in the result's type."""
        if not isinstance(argument, Node):
            return self.build.constant(_finite(argument), self.result.dtype)
        if isinstance(size := argument.meta.get("val"), torch.SymInt):
            if isinstance(dim := dim_of(size), int):
                return self.promoted(dim)
            scalar = TensorType.of((), self.result.dtype)
            return self.build.add_op(core.Size.of((), [scalar], core.DimName(dim)))
        return self.build.cast(self.tensor(argument), self.result.dtype)

    def make(self, kind: type[Op[Any]], *operands: SSAValue, attrs: Any = None) -> Op[Any]:
        return kind.of(operands, [self.result], attrs)


Reader = Callable[[_Call], Op[Any]]


def _finite(number: object) -> float:
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise _NotCore
    return float(number)


def _integers(*numbers: Any) -> tuple[int, ...]:
    if not all(isinstance(number, int) for number in numbers):
        raise _NotCore
    return numbers


def _view(kind: type[core.Reshape | core.Broadcast]) -> Reader:
    def read(call: _Call) -> Op[Any]:
        source = call.tensor(call.argument(0))
        if type_of(source).dtype != call.result.dtype or call.node.target is aten.view.dtype:
            raise _NotCore
        return call.make(kind, source)

    return read


def _cast(call: _Call) -> Op[Any]:
    source = call.argument(0)
    if source.meta["val"].device != call.node.meta["val"].device:
        raise _NotCore
    return call.make(core.Cast, call.tensor(source))


def _permute(call: _Call) -> Op[Any]:
    axes = tuple(axis % call.result.rank for axis in call.argument(1))
    return call.make(core.Transpose, call.tensor(call.argument(0)), attrs=core.Axes(axes))


def _slice(call: _Call) -> Op[Any]:
    axis, start, stop, step = (call.argument(index) for index in range(1, 5))
    bounds = _integers(start or 0, 2**63 - 1 if stop is None else stop, step)
    attrs = core.Range(axis % call.result.rank, *bounds)
    return call.make(core.Slice, call.tensor(call.argument(0)), attrs=attrs)


def _select(call: _Call) -> Op[Any]:
    source = call.tensor(call.argument(0))
    shape = list(type_of(source).shape)
    axis, index = _integers(call.argument(1) % len(shape), call.argument(2))
    shape[axis] = 1
    row = core.Range(axis, index, index + 1 or 2**63 - 1)
    sliced = core.Slice.of([source], [TensorType.of(shape, call.result.dtype)], row)
    return call.make(core.Reshape, call.build.add_op(sliced))


def _part_of_split(call: _Call) -> Op[Any]:
    split, index = call.argument(0), call.argument(1)
    if getattr(split.target, "overloadpacket", None) not in (aten.split, aten.split_with_sizes):
        raise _NotCore
    whole = _Call(call.build, call.value, split, call.result)
    axis = whole.argument(2) % call.result.rank
    sizes = _integers(*(dim_of(part.shape[axis]) for part in split.meta["val"]))
    start = sum(sizes[:index])
    attrs = core.Range(axis, start, start + sizes[index])
    return call.make(core.Slice, call.tensor(whole.argument(0)), attrs=attrs)


def _unary(kind: type[core.Sqrt | core.Rsqrt | core.Square]) -> Reader:
    return lambda call: call.make(kind, call.promoted(call.argument(0)))


def _binary(kind: type[core.Binary]) -> Reader:
    def read(call: _Call) -> Op[Any]:
        # What is left of the schema is `alpha` or `rounding_mode`.
        extras = [*call.node.args[2:], *call.node.kwargs.values()]
        if len(call.node.args) < 2 or any(extra not in (1, None) for extra in extras):
            raise _NotCore
        return call.make(kind, *map(call.promoted, call.node.args[:2]))

    return read


def _reciprocal(call: _Call) -> Op[Any]:
    return call.make(core.Div, call.promoted(1), call.promoted(call.argument(0)))


def _reduction(kind: type[core.Reduction]) -> Reader:
    def read(call: _Call) -> Op[Any]:
        source = call.promoted(call.argument(0))
        if not (rank := type_of(source).rank):
            raise _NotCore
        has_axes = call.node.target in (aten.mean.dim, aten.sum.dim_IntList)
        axes = (call.argument(1) if has_axes else None) or range(rank)
        return call.make(core.Reshape, call.build.reduce(kind, source, _integers(*axes)))

    return read


def _matmul(call: _Call) -> Op[Any]:
    return call.make(core.Matmul, *(call.promoted(call.argument(index)) for index in (0, 1)))


def _matmul_with_addend(call: _Call) -> Op[Any]:
    addend, lhs, rhs = (call.promoted(call.argument(index)) for index in range(3))
    alpha, beta = (_finite(call.node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
    # A term with a scale of zero is not read, so that a NaN in it does not spread.
    if alpha == 0:
        raise _NotCore
    if beta == 0:
        return call.make(core.Matmul, lhs, rhs, attrs=core.Scales(alpha))
    return call.make(core.Matmul, lhs, rhs, addend, attrs=core.Scales(alpha, beta))


_READERS: dict[object, Reader] = {
    **dict.fromkeys(
        (aten.view, aten.reshape, aten._unsafe_view, aten.squeeze, aten.unsqueeze),
        _view(core.Reshape),
    ),
    # The IR has no strides, so a copy is the same value.
    **dict.fromkeys((aten.clone, aten.alias), _view(core.Reshape)),
    **dict.fromkeys((prims.convert_element_type, aten._to_copy), _cast),
    aten.expand: _view(core.Broadcast),
    aten.permute: _permute,
    aten.slice: _slice,
    aten.select: _select,
    operator.getitem: _part_of_split,
    aten.square: _unary(core.Square),
    aten.sqrt: _unary(core.Sqrt),
    aten.rsqrt: _unary(core.Rsqrt),
    aten.reciprocal: _reciprocal,
    aten.add: _binary(core.Add),
    aten.sub: _binary(core.Sub),
    aten.mul: _binary(core.Mul),
    aten.div: _binary(core.Div),
    aten.pow: _binary(core.Pow),
    aten.sum: _reduction(core.Sum),
    aten.mean: _reduction(core.Mean),
    **dict.fromkeys((aten.mm, aten.bmm), _matmul),
    **dict.fromkeys((aten.addmm, aten.baddbmm), _matmul_with_addend),
}
