"""A whole model: a host for each of its graphs, and what is left to do once they are grafted."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from opgraft.common.messages import counted
from opgraft.hosts.onnx.cleanup import keep_only_proved, remove_dead
from opgraft.hosts.onnx.composites import STANDARD
from opgraft.hosts.onnx.grafter import Scope
from opgraft.hosts.onnx.host import OnnxHost
from opgraft.hosts.onnx.nodes import (
    Names,
    innermost_first,
    kind_of,
    nodes_within,
    static_shape,
    subgraphs,
)
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.signature import DOMAIN, DOMAIN_VERSION
from opgraft.hosts.onnx.standard import opsets
from opgraft.hosts.onnx.standard.host import OPSET, StandardHost
from opgraft.hosts.onnx.weights import Weights
from opgraft.ir.types import TensorType

_IR_WITH_DEFAULTS = 4
"""From here on, an initializer that is also an input can be fed."""
_IR_WITH_FUNCTIONS = 8
_IR_OF_STANDARD_OPS = 11
_OPEN_BODIES = ("If", "Loop", "Scan")


class ModelRewrite:
    def __init__(self, model: ir.Model, kernels: str, standard_ops: bool) -> None:
        """`kernels` is the family that the target runs."""
        self.model, self._kernels, self._standard_ops = model, kernels, standard_ops
        if model.ir_version < _IR_WITH_DEFAULTS:
            model.graph.inputs[:] = [v for v in model.graph.inputs if not v.is_initializer()]
            model.ir_version = _IR_WITH_DEFAULTS
        self._names, self._shapes = Names(model), Shapes(model)
        self._weights = Weights(model, self._names)
        self.hosts: list[OnnxHost] = []
        self._standard_before = sum(kind_of(node) in STANDARD for node in model.graph.all_nodes())
        self._obstacles = _obstacles(model, self._shapes)

    def each_host(self, kind: type[OnnxHost] = OnnxHost) -> Iterator[OnnxHost]:
        """Each is to be grafted before the next is asked for."""
        closed = {
            inner: kind_of(node)
            for node in nodes_within(self.model.graph)
            if kind_of(node) not in _OPEN_BODIES
            for body in subgraphs(node)
            for inner in innermost_first(body)
        }
        for graph in list(innermost_first(self.model.graph)):
            scope = Scope(self.model, graph, self._shapes, self._weights, self._names)
            scope.closed_by = closed.get(graph)
            self.hosts.append((StandardHost if self._standard_ops else kind)(scope, self._kernels))
            yield self.hosts[-1]

    @property
    def removed(self) -> list[ir.Node]:
        """The model's own nodes that grafts have replaced."""
        return [node for host in self.hosts for node in host.removed]

    def state_types(self) -> None:
        """Writes what is known of each value into the model, for a reader that infers nothing."""
        for value in (value for node in self.model.graph.all_nodes() for value in node.outputs):
            if isinstance(type_ := self._shapes.type_of(value), TensorType):
                value.dtype = self._shapes.dtype_of(value) or ir.DataType.UNDEFINED
                value.shape = static_shape(type_.shape)

    def finish(self, grafted: bool, narrow_weights: bool = True) -> list[str]:
        """Returns notes for the report."""
        model, notes = self.model, self._obstacles
        remove_dead(self._weights.transposes.values())
        if grafted:
            keep_only_proved(model, self._shapes, self._names)
        if self._standard_ops:
            _drop_our_functions(model)
            if self._standard_before:
                notes.append(f"The file has {counted(self._standard_before, 'such node')} already.")
            if grafted and model.opset_imports[""] < OPSET:
                notes.append(opsets.upgrade(model, OPSET, self._shapes, self._names))
                model.ir_version = max(model.ir_version, _IR_OF_STANDARD_OPS)
        elif self._kernels == "cpu":
            if narrow_weights:
                remove_dead(self._weights.drop_wide_copies())
            notes += self._weights.summary()
            if grafted:
                model.opset_imports[DOMAIN] = DOMAIN_VERSION
                model.ir_version = max(model.ir_version, _IR_WITH_FUNCTIONS)
        model.graph.sort()
        return notes


def _obstacles(model: ir.Model, shapes: Shapes) -> list[str]:
    """What can hide a site so well that the report has no near miss for it."""
    nodes = list(model.graph.all_nodes())
    products = (node.outputs[0] for node in nodes if kind_of(node) == "Mul")
    counts = {
        "initializers are also inputs, so no pattern takes them for constants": sum(
            value.is_initializer() for value in model.graph.inputs
        ),
        "Mul nodes have an unknown number of axes, so no pattern holds them": sum(
            shapes.sizes_of(value) is None for value in products
        ),
        "tensors are split into sequences, which no pattern looks through": sum(
            kind_of(node) == "SplitToSequence" for node in nodes
        ),
    }
    return [f"{count} {what}." for what, count in counts.items() if count]


def _drop_our_functions(model: ir.Model) -> None:
    for id_ in [id_ for id_ in model.functions if id_[0] == DOMAIN]:
        del model.functions[id_]
    model.opset_imports.pop(DOMAIN, None)
