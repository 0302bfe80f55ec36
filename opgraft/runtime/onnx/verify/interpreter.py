"""Runs an ONNX graph a node at a time. So inner values show, and weights widen one by one."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.equivalence.compare import Array
from opgraft.hosts.onnx.nodes import VIEWS, dtype_name, kind_of, reads, subgraphs
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.passes.activations import MEANT
from opgraft.runtime.onnx.verify import sessions
from opgraft.runtime.onnx.verify.control_flow import CONTROL_FLOW
from opgraft.runtime.onnx.verify.single_nodes import FLOATS, SingleNodes

Values = MutableMapping[ir.Value, "Held"]


class RunFailed(ValueError):
    """A node does not run on the values that reach it."""


@dataclass(frozen=True)
class Held:
    array: Any
    is_data: bool
    """Whether it depends on the elements of an input. Tables and sizes do not."""


@dataclass(frozen=True)
class Interpreter:
    model: ir.Model
    feeds: Mapping[str, Any]
    nodes: SingleNodes
    in_float64: bool = False
    """Only data is widened: a size that is computed in floats must round as it always does."""
    wide_constants: bool = False
    """Whether arithmetic on constants is widened too."""
    meant_constants: bool = False
    """Whether an activation's constants, which a 16-bit export has rounded, are made exact."""
    on_value: Callable[[ir.Value, Held], object] = lambda value, held: None
    on_graph: Callable[[ir.Graph, Values], object] = lambda graph, values: None
    """Called as a graph ends, when its values that are among `kept` are still there."""
    kept: Collection[ir.Value] = ()
    top_k: Callable[[Array, Array, int, bool], Array] | None = None
    """Gives the indices to go on with, for a TopK's scores, indices, `axis` and `sorted`."""
    function: ir.Function | None = None
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)
    """The attributes that `function` was called with."""

    def but(self, **changes: Any) -> Interpreter:
        return dataclasses.replace(self, **changes)

    def outputs(self) -> list[Any]:
        return [held.array for held in self._graph(self.model.graph, self.inputs())]

    def inputs(self) -> Values:
        named = {str(value.name): value for value in self.model.graph.inputs}
        return {named[name]: Held(array, True) for name, array in self.feeds.items()}

    def compute(
        self, nodes: Iterable[ir.Node], values: Values, results: Sequence[ir.Value]
    ) -> list[Held]:
        """`values` takes what `nodes` compute, and loses it again after its last use."""
        nodes = list(nodes)
        last_readers = {value: node for node in nodes for value in reads(node)}
        own = set()
        for node in nodes:
            for value, held in zip(node.outputs, self._node(node, values), strict=False):
                values[value] = held
                own.add(value)
                self.on_value(value, held)
            for value in reads(node):
                is_done = value in own and last_readers[value] is node
                if is_done and value not in self.kept and value not in results:
                    del values[value]
        return [_read(value, values) for value in results]

    def _graph(self, graph: ir.Graph, values: Values) -> list[Held]:
        results = self.compute(graph, values, list(graph.outputs))
        self.on_graph(graph, values)
        return results

    def _node(self, node: ir.Node, values: Values) -> list[Held]:
        inputs = [_read(value, values) for value in node.inputs]
        attributes = {
            name: self.arguments[attr.ref_attr_name] if attr.ref_attr_name else attr
            for name, attr in node.attributes.items()
            if not attr.ref_attr_name or attr.ref_attr_name in self.arguments
        }
        function = self.model.functions.get(node.op_identifier())
        has_kernel = node.domain == DOMAIN and (self.nodes.library or self.nodes.kernels)
        runs_kernel = has_kernel and not self.in_float64
        if function is not None and not runs_kernel:
            defaults = {n: a for n, a in function.attributes.items() if a.value is not None}
            inside = self.but(function=function, arguments=defaults | attributes)
            inputs += [_ABSENT] * (len(function.inputs) - len(inputs))
            return inside._graph(function.graph, dict(zip(function.inputs, inputs, strict=True)))

        kind, arrays = kind_of(node), [held.array for held in inputs]
        plain = {name: attr.value for name, attr in attributes.items()}
        if kind == "Constant" and "value" in plain:
            return [Held(plain["value"].numpy(), False)]
        if kind in CONTROL_FLOW:

            def run(body: ir.Graph, given: Sequence[Any]) -> list[Any]:
                held = {v: Held(a, True) for v, a in zip(body.inputs, given, strict=True)}
                return [result.array for result in self._graph(body, ChainMap(held, values))]

            return [Held(result, True) for result in CONTROL_FLOW[kind](plain, arrays, run)]

        is_data = any(held.is_data for held in inputs) and kind not in ("Shape", "Size")
        is_data |= self.wide_constants and bool(inputs) and kind not in (*VIEWS, "CastLike")
        if is_data and self.meant_constants:
            arrays = [held.array if held.is_data else _meant(held.array) for held in inputs]
        results = self._plain(node, attributes, arrays, is_data and self.in_float64)
        if kind == "TopK" and self.top_k:
            axis = plain.get("axis", -1)
            indices = self.top_k(arrays[0], results[1], axis, bool(plain.get("sorted", 1)))
            results = [np.take_along_axis(arrays[0], indices, axis), indices]
        return [Held(result, is_data) for result in results]

    def _plain(
        self, node: ir.Node, attributes: Mapping[str, ir.Attr], arrays: list[Any], wide: bool
    ) -> list[Any]:
        opsets = dict(self.model.opset_imports)
        opsets |= self.function.opset_imports if self.function is not None else {}
        subject = f"the {node.op_type} node that gives {node.outputs[0].name!r}"
        if list(subgraphs(node)):
            raise RunFailed(f"{subject} holds a graph, and only If, Loop and Scan can be followed")
        try:
            run = self.nodes.in_float64 if wide else self.nodes.as_written
            return run(node, attributes, opsets, arrays)
        except sessions.ERRORS as error:
            cause = str(error).rpartition("Status Message: ")[2]
            raise RunFailed(f"{subject} fails: {cause}") from None


_ABSENT = Held(None, False)


def _meant(array: Any) -> Any:
    if not isinstance(array, np.ndarray) or array.size != 1 or array.dtype not in FLOATS:
        return array
    exact = MEANT.get(dtype_name(ir.DataType.from_numpy(array.dtype)), {}).get(array.item())
    return array if exact is None else np.full(array.shape, exact)


def _read(value: ir.Value | None, values: Values) -> Held:
    if value is None:
        return _ABSENT
    if value in values:
        return values[value]
    if value.const_value is None:
        raise RunFailed(f"{value.name!r} is a sparse initializer, or has no value")
    return Held(value.const_value.numpy(), False)
