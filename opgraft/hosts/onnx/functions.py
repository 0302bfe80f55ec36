"""Inlines a model's own functions, since a pattern needs the caller's shapes and weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir
from onnx_ir.passes import PassError
from onnx_ir.passes.common import InlinePass, NameFixPass

from opgraft.hosts.onnx.nodes import all_nodes, nodes_within, subgraphs

_ORIGIN = "opgraft.function"

Identifiers = set[ir.OperatorIdentifier]


def inlinable(model: ir.Model) -> Identifiers:
    """Those that no node gives a graph, and whose opsets are the model's."""
    given_graphs = {node.op_identifier() for node in all_nodes(model) if list(subgraphs(node))}
    return {
        id_
        for id_, function in model.functions.items()
        if id_ not in given_graphs
        and all(model.opset_imports.get(d, v) == v for d, v in function.opset_imports.items())
    }


def inline(model: ir.Model, chosen: Collection[ir.OperatorIdentifier]) -> None:
    """The definitions of the `chosen` functions stay in the model."""
    if not chosen:
        return
    definitions = dict(model.functions)
    try:
        InlinePass(lambda function: function.identifier() in chosen)(model)
    except PassError as error:
        raise ValueError(f"not a valid ONNX model: {error.__cause__ or error}") from None
    model.functions.clear()
    model.functions.update(definitions)
    NameFixPass()(model)


def mark(model: ir.Model) -> None:
    """Notes on each node of a function where it is from. Its inlined copies keep the note."""
    for id_, function in model.functions.items():
        for node in nodes_within(function.graph):
            node.metadata_props[_ORIGIN] = repr(id_)


def origins_of(model: ir.Model, nodes: Iterable[ir.Node]) -> Identifiers:
    """The functions that marked `nodes` came from, and those that call them."""
    notes = {node.metadata_props.get(_ORIGIN) for node in nodes}
    return with_callers(model, {id_ for id_ in model.functions if repr(id_) in notes})


def with_callers(model: ir.Model, origins: Identifiers) -> Identifiers:
    callees = {id_: _called_in(function.graph) for id_, function in model.functions.items()}
    while callers := {id_ for id_ in callees.keys() - origins if callees[id_] & origins}:
        origins |= callers
    return origins


def in_use(model: ir.Model) -> Identifiers:
    """The functions that the main graph calls, directly or through others."""
    found, level = Identifiers(), _called_in(model.graph)
    while level := (level & model.functions.keys()) - found:
        found |= level
        level = {callee for id_ in level for callee in _called_in(model.functions[id_].graph)}
    return found


def calls_in(model: ir.Model) -> int:
    return sum(node.op_identifier() in model.functions for node in all_nodes(model))


def _called_in(graph: ir.Graph) -> Identifiers:
    return {node.op_identifier() for node in nodes_within(graph)}
