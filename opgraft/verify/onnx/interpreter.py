"""Runs an ONNX graph a node at a time. So inner values show, and weights widen one by one."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opgraft.hosts.onnx import sparse
from opgraft.hosts.onnx.nodes import VIEWS, describe, dtype_name, kind_of, reads, subgraphs
from opgraft.hosts.onnx.signature import DOMAIN
from opgraft.passes.activations import EXACT_CONSTANTS
from opgraft.verify.onnx import references, sessions
from opgraft.verify.onnx.discontinuous import Choose, chosen
from opgraft.verify.onnx.random_ops import RandomOps
from opgraft.verify.onnx.sessions import FLOATS, SingleNodes

Values = MutableMapping[ir.Value, "RunValue"]
Attributes = Mapping[str, Any]
RunBody = Callable[[ir.Graph, Sequence[Any]], list[Any]]


class RunFailed(ValueError):
    """A node does not run on the values that reach it."""


@dataclass(frozen=True)
class RunValue:
    array: Any
    is_data: bool
    """Whether it depends on the elements of an input. Constants and sizes do not."""


class NodeRun(NamedTuple):
    """One run of one node."""

    node: ir.Node
    callers: tuple[ir.Node, ...]
    """The calls of the functions that it is inside."""
    attributes: Mapping[str, Any]
    inputs: Sequence[RunValue]
    results: Sequence[Any]
    read: Callable[[ir.Value], RunValue]
    entered: Collection[ir.Graph] = ()
    chooses: bool = False


@dataclass(frozen=True)
class Interpreter:
    model: ir.Model
    feeds: Mapping[str, Any]
    nodes: SingleNodes
    in_float64: bool = False
    """Only data is widened: a size that is computed in floats must round as it always does."""
    wide_constants: bool = False
    """Whether arithmetic on constants is widened too."""
    exact_constants: bool = False
    """Whether an activation's constants, which a 16-bit export has rounded, are made exact."""
    integer_products: Mapping[str, references.Reference] = field(default_factory=dict)
    """For float64, where our kernels round activations out of sight. Those are then no choices."""
    on_value: Callable[[ir.Value, RunValue], object] = lambda value, held: None
    on_graph: Callable[[ir.Graph, Values], object] = lambda graph, values: None
    """Called as a graph ends, when its values that are among `kept` are still there."""
    kept: Collection[ir.Value] = ()
    on_node: Callable[[NodeRun], object] = lambda visit: None
    choose: Choose | None = None
    """Gives the result to go on with, for each discontinuous op."""
    random_ops: RandomOps | None = None
    random_calls: Counter[ir.Node] = field(default_factory=Counter)
    callers: tuple[ir.Node, ...] = ()
    function: ir.Function | None = None
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)
    """The attributes that `function` was called with."""

    def but(self, **changes: Any) -> Interpreter:
        """For a new run, whose random nodes start again."""
        return dataclasses.replace(self, random_calls=Counter(), **changes)

    def outputs(self) -> list[Any]:
        return [held.array for held in self.but()._graph(self.model.graph, self.inputs())]

    def inputs(self) -> Values:
        named = {str(value.name): value for value in self.model.graph.inputs}
        return {named[name]: RunValue(array, True) for name, array in self.feeds.items()}

    def compute(
        self, nodes: Iterable[ir.Node], values: Values, results: Sequence[ir.Value]
    ) -> list[RunValue]:
        """`values` takes what `nodes` compute, and loses it again after its last use."""
        nodes = list(nodes)
        last_readers = {value: node for node in nodes for value in reads(node)}
        own, wanted = set(), set(results)
        for node in nodes:
            for value, held in zip(node.outputs, self._node(node, values), strict=False):
                values[value] = held
                own.add(value)
                self.on_value(value, held)
            for value in reads(node):
                is_done = value in own and last_readers[value] is node
                if is_done and value not in self.kept and value not in wanted:
                    del values[value]
        return [_read(value, values) for value in results]

    def _graph(self, graph: ir.Graph, values: Values) -> list[RunValue]:
        results = self.compute(graph, values, list(graph.outputs))
        self.on_graph(graph, values)
        return results

    def _node(self, node: ir.Node, values: Values) -> list[RunValue]:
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
            inside = dataclasses.replace(
                self,
                function=function,
                arguments=defaults | attributes,
                callers=(*self.callers, node),
            )
            inputs += [_ABSENT] * (len(function.inputs) - len(inputs))
            return inside._graph(function.graph, dict(zip(function.inputs, inputs, strict=True)))

        kind, arrays = kind_of(node), [held.array for held in inputs]
        plain = {name: attr.value for name, attr in attributes.items()}
        if kind == "Constant" and "value" in plain:
            return [RunValue(plain["value"].numpy(), False)]
        if kind == sparse.OP:
            return [RunValue(sparse.dense(plain), False)]
        visit = partial(
            NodeRun, node, self.callers, plain, inputs, read=partial(_read, values=values)
        )
        if kind in CONTROL_FLOW:
            entered = set()

            def run(body: ir.Graph, given: Sequence[Any]) -> list[Any]:
                entered.add(body)
                held = {v: RunValue(a, True) for v, a in zip(body.inputs, given, strict=True)}
                return [result.array for result in self._graph(body, ChainMap(held, values))]

            results = CONTROL_FLOW[kind](plain, arrays, run)
            self.on_node(visit(results, entered=entered))
            return [RunValue(result, True) for result in results]
        if self.random_ops and node in self.random_ops:
            self.random_calls[node] += 1
            results = self.random_ops.results(node, plain, arrays, self.random_calls[node])
            self.on_node(visit(results))
            return [RunValue(result, True) for result in results]

        is_data = any(held.is_data for held in inputs) and kind not in ("Shape", "Size")
        is_data |= self.wide_constants and bool(inputs) and kind not in (*VIEWS, "CastLike")
        if is_data and self.exact_constants:
            arrays = [held.array if held.is_data else _unrounded(held.array) for held in inputs]
        results = own = self._plain(node, attributes, arrays, is_data and self.in_float64)
        if is_data and self.choose and not self._is_integer_product(node):
            results = chosen(node, plain, arrays, own, self.choose)
        self.on_node(visit(results, chooses=results is not own))
        return [RunValue(result, is_data) for result in results]

    def _is_integer_product(self, node: ir.Node) -> bool:
        if kind_of(node) not in self.integer_products:
            return False
        readers = node.outputs[0].consumers() if node.op_type.endswith("Linear") else ()
        return all(kind_of(reader) in self.integer_products for reader in readers)

    def _plain(
        self, node: ir.Node, attributes: Mapping[str, ir.Attr], arrays: list[Any], wide: bool
    ) -> list[Any]:
        opsets = dict(self.model.opset_imports)
        opsets |= self.function.opset_imports if self.function is not None else {}
        subject = describe(node)
        if list(subgraphs(node)):
            raise RunFailed(f"{subject} holds a graph, and we do not know how it runs that")
        kind, named = kind_of(node), {name: attr.value for name, attr in attributes.items()}
        reference = references.IN_FLOAT64.get(kind) if wide else None
        if wide and self._is_integer_product(node):
            reference = self.integer_products[kind]
        elif not wide and kind == references.MATMUL_NBITS:
            reference = references.as_allowed
        elif kind == "Transpose" and sessions.is_packed(arrays[0]):
            return [arrays[0].transpose(named.get("perm"))]  # No session returns such a tensor.
        # What a reference trips over, onnxruntime explains.
        with np.errstate(all="ignore"), contextlib.suppress(ValueError, IndexError, KeyError):
            given = sessions.widened(arrays) if wide and reference else arrays
            results = reference(named, *given) if reference else None
            if results and not any(value.name for value in node.outputs[len(results) :]):
                return results
        try:
            run = self.nodes.in_float64 if wide else self.nodes.as_written
            return run(node, attributes, opsets, arrays)
        except sessions.ERRORS as error:
            cause = str(error).rpartition("Status Message: ")[2]
            raise RunFailed(f"{subject} fails: {cause}") from None


_ABSENT = RunValue(None, False)


def _unrounded(array: Any) -> Any:
    if not isinstance(array, np.ndarray) or array.size != 1 or array.dtype not in FLOATS:
        return array
    dtype = dtype_name(ir.DataType.from_numpy(array.dtype))
    exact = EXACT_CONSTANTS.get(dtype, {}).get(array.item())
    return array if exact is None else np.full(array.shape, exact)


def _read(value: ir.Value | None, values: Values) -> RunValue:
    if value is None:
        return _ABSENT
    if value in values:
        return values[value]
    if value.const_value is None:
        raise RunFailed(f"{value.name!r} has no value")
    return RunValue(value.const_value.numpy(), False)


def _if(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    return run(attributes["then_branch" if inputs[0].item() else "else_branch"], [])


def _loop(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    (trips, given, *carried), body = inputs, attributes["body"]
    going, steps = np.array(True) if given is None else given, list[list[Any]]()
    while (trips is None or len(steps) < trips.item()) and (given is None or going.item()):
        going, *results = run(body, [np.array(len(steps), np.int64), going, *carried])
        carried, scanned = results[: len(carried)], results[len(carried) :]
        steps.append(scanned)
        if trips is None and not going.item():
            break
    return [*carried, *_stacked(steps, body.outputs[1 + len(carried) :], {})]


def _scan(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    count, body = attributes["num_scan_inputs"], attributes["body"]
    carried, steps = inputs[:-count], list[list[Any]]()
    axes, directions = (
        attributes.get(f"scan_input_{name}", [0] * count) for name in ("axes", "directions")
    )
    sequences = [
        np.moveaxis(array, axis, 0)[:: -1 if backwards else 1]
        for array, axis, backwards in zip(inputs[-count:], axes, directions, strict=True)
    ]
    for elements in zip(*sequences, strict=True):
        results = run(body, [*carried, *(np.array(element) for element in elements)])
        carried, scanned = results[: len(carried)], results[len(carried) :]
        steps.append(scanned)
    return [*carried, *_stacked(steps, body.outputs[len(carried) :], attributes)]


def _sequence_map(attributes: Attributes, inputs: list[Any], run: RunBody) -> list[Any]:
    body, count = attributes["body"], len(inputs[0])
    columns = (given if isinstance(given, list) else [given] * count for given in inputs)
    steps = [run(body, arguments) for arguments in zip(*columns, strict=True)]
    return [[step[index] for step in steps] for index in range(len(body.outputs))]


def _stacked(steps: list[list[Any]], declared: Sequence[ir.Value], attrs: Attributes) -> list[Any]:
    axes, directions = (
        attrs.get(f"scan_output_{name}", [0] * len(declared)) for name in ("axes", "directions")
    )
    if not steps:
        shapes = ([d if isinstance(d, int) else 0 for d in v.shape or ()] for v in declared)
        dtypes = ((value.dtype or ir.DataType.FLOAT).numpy() for value in declared)
        return [np.zeros([0, *shape], dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    return [
        np.stack(parts[:: -1 if backwards else 1], axis)
        for parts, axis, backwards in zip(zip(*steps, strict=True), axes, directions, strict=True)
    ]


CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
