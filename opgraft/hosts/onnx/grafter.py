"""Puts scheduled ops into the graph that they were imported from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.cleanup import take_name
from opgraft.hosts.onnx.emitter import Emitter
from opgraft.hosts.onnx.nodes import ONNX_DTYPES, Names, static_shape
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature, op_type_for
from opgraft.hosts.onnx.weights import View, Weights, view_of
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.fused import FusedOp
from opgraft.ir.fused.cached_attention import CachedAttention
from opgraft.ir.op import host_ids
from opgraft.ir.schedule import Storage
from opgraft.ir.types import Shape, TensorType, may_be_equal, type_of
from opgraft.ir.weights import Panels


class Scope:
    """One graph of a model, with what all of the model's graphs share."""

    def __init__(
        self, model: ir.Model, graph: ir.Graph, shapes: Shapes, weights: Weights, names: Names
    ) -> None:
        self.model, self.graph, self.shapes, self.weights = model, graph, shapes, weights
        self.writer = Writer(model.opset_imports.get("", 0), names, self._append)
        self.closed_by: str | None = None
        """The op whose body it lies in, if we do not know how that runs it."""
        self.added: list[ir.Node] = []
        self.values: dict[str, ir.Value] = {}
        """By host id."""
        self.host_shapes: dict[str, Shape] = {}
        """By host id, as they were before any graft."""

    def view_of(self, value: SSAValue) -> View | None:
        return view_of(value, self.values)

    def _append(self, node: ir.Node) -> None:
        self.graph.append(node)
        self.shapes.add(node)
        self.added.append(node)


class Grafter:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.writer = scope, scope.writer
        self._emitter = Emitter(self.writer, self._from_host)
        self.replacements: dict[ir.Value, ir.Value] = {}
        """For each value that is replaced. Its readers are still to be redirected."""

    def graft(self, op: FusedOp[Any], results: Sequence[ir.Value]) -> None:
        """`results` are those of the nodes that were written for the op."""
        for result, value in zip(op.results, results, strict=True):
            self._emitter.written[result] = value
            _state_type(value, type_of(result))
            self.scope.shapes.trust_declared(value)
            for position, id_ in enumerate(dict.fromkeys(host_ids(result))):
                shape = self.scope.host_shapes[id_]
                own = self.writer.reshape(value, given_shape(op, result, shape), shape)
                self._replace(id_, self.writer.node("Identity", own) if position else own)

    def value(self, value: SSAValue) -> ir.Value:
        return self._emitter.value(value)

    def stored(self, value: SSAValue, storage: Storage) -> ir.Value:
        """A constant operand, packed or narrowed as its schedule asks."""
        view, weights = self.scope.view_of(value), self.scope.weights
        assert view is not None
        if storage.panels:
            panels = Panels.of(type_of(value).shape, storage.panels)
            return weights.packed(view, storage.dtype, panels)
        # The same views, of the narrow copy.
        build = CoreBuilder(lambda _: None)
        shape = type_of(view.steps[0].operands[0] if view.steps else value).shape
        root = last = build.add_op(core.Input.of((), [TensorType.of(shape, storage.dtype)]))
        for step in view.steps:
            if not isinstance(step, core.Cast):
                type_ = TensorType.of(step.type.shape, storage.dtype)
                last = build.add_op(type(step).of([last], [type_], step.attrs))
        return Emitter(self.writer, {root: weights.narrowed(view.root)}.get).value(last)

    def _from_host(self, value: SSAValue) -> ir.Value | None:
        if not (ids := host_ids(value)):
            return None
        source = self.scope.host_shapes[ids[0]]
        return self.writer.reshape(self.scope.values[ids[0]], source, type_of(value).shape)

    def _replace(self, id_: str, new: ir.Value) -> None:
        old, stated = self.scope.values[id_], (new.type, new.shape)
        before, after = old.producer(), new.producer()
        assert before is not None and after is not None
        after.metadata_props.update(before.metadata_props)
        after.doc_string = after.doc_string or before.doc_string
        self.scope.shapes.alias(new, old)
        take_name(old, new)
        if not old.is_graph_output() and (new.type is None or new.shape is None):
            new.type, new.shape = stated
        self.scope.values[id_] = new
        self.replacements[old] = new


def given_shape(op: FusedOp[Any], result: SSAValue, wanted: Shape) -> Shape:
    """That of a result. A cache that has grown has another name for its length in the graph."""
    shape = type_of(result).shape
    is_cache = isinstance(op, CachedAttention) and result is not op.results[0]
    return (
        wanted
        if is_cache and len(shape) == len(wanted) and all(map(may_be_equal, shape, wanted))
        else shape
    )


def our_node(grafter: Grafter, op: FusedOp[Any]) -> Sequence[ir.Value]:
    assert op.schedule is not None
    signature, storage = Signature.of(op), {s.operand: s for s in op.schedule.storage}
    name, functions = op_type_for(op.pattern(), signature.text), grafter.scope.model.functions
    if (DOMAIN, name, "") not in functions:
        functions[DOMAIN, name, ""] = function_for(signature, grafter.writer.opset)
    inputs = [
        grafter.stored(value, storage[operand]) if operand in storage else grafter.value(value)
        for operand, value in op.named_operands.items()
    ]
    spec = {ATTRIBUTE: signature.text}
    return grafter.writer.nodes(name, inputs, len(op.results), DOMAIN, **spec).outputs


def _state_type(value: ir.Value, type_: TensorType) -> None:
    """onnxruntime cannot infer a custom op's shapes, and would take named sizes to be equal."""
    value.dtype = ONNX_DTYPES[type_.dtype]
    value.shape = static_shape(type_.shape)


def function_for(signature: Signature, opset: int) -> ir.Function:
    """It runs in a grafted node's place where our library is not loaded."""
    op, nodes = signature.op(), list[ir.Node]()
    writer = Writer(opset, Names(), nodes.append)
    inputs = [ir.Value(name=name) for name in op.operand_names(op.attrs)]
    given = dict(zip(op.operands, inputs, strict=True))
    outputs = [*map(Emitter(writer, given.get).value, op.results)]
    opsets = {"": opset} | {node.domain: 1 for node in nodes if node.domain}
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports=opsets)
    spec = ir.Attr(ATTRIBUTE, ir.AttributeType.STRING, None)
    name = op_type_for(signature.pattern, signature.text)
    return ir.Function(DOMAIN, name, graph=graph, attributes=[spec])
