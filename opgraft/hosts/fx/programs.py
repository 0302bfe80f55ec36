"""Gets an exported program ready for a graft, and keeps its signatures true through one."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from opgraft.hosts.fx.host import parts_of
from opgraft.hosts.fx.internals import assert_tensor_metadata, get_node_storage

aten = torch.ops.aten


def functional(program: ExportedProgram, rules: Any = None) -> ExportedProgram:
    """A new program that writes nothing in place, as our passes need it."""
    try:
        with torch.no_grad():
            plain: ExportedProgram = program.run_decompositions({} if rules is None else rules)
    except AssertionError as error:
        raise ValueError(
            f"torch cannot make this program functional ({error}). It cannot if a buffer that is "
            "written has two names, as in transformers' static cache: export with strict=True"
        ) from error
    # Each would count as a reader of its tensor.
    for part in parts_of(plain.graph_module):
        for node in part.graph.find_nodes(op="call_function", target=assert_tensor_metadata):
            part.graph.erase_node(node)
    with following_signatures(plain):
        _copy_inputs_that_become_state(plain)
    return plain


def _copy_inputs_that_become_state(program: ExportedProgram) -> None:
    """After `a.copy_(b); b.copy_(c)`, torch returns b itself for a, and may then write b first."""
    graph, specs = program.graph, program.graph_signature.output_specs
    inputs = set(map(get_node_storage, graph.find_nodes(op="placeholder"))) - {None}
    output = graph.output_node()
    results = list[Any](output.args[0])
    for index, (spec, result) in enumerate(zip(specs, results, strict=False)):
        if spec.kind is not OutputKind.USER_OUTPUT and get_node_storage(result) in inputs:
            with graph.inserting_before(output):
                results[index] = clone = graph.call_function(aten.clone.default, (result,))
            clone.meta = {"val": result.meta["val"].clone(), "nn_module_stack": {}}
    output.args = (tuple(results),)


@contextlib.contextmanager
def following_signatures(program: ExportedProgram) -> Iterator[None]:
    """They name nodes. For the time being each is a result, which a graft keeps and rewires."""
    graph, outputs = program.graph, program.graph_signature.output_specs
    calls = filter(None, (entry.signature for entry in program.module_call_graph))
    inner = [argument for call in calls for argument in (*call.inputs, *call.outputs)]
    nodes, output = {node.name: node for node in graph.nodes}, graph.output_node()
    inner = [argument for argument in inner if argument.name in nodes]
    output.args = ((*output.args[0], *(nodes[argument.name] for argument in inner)),)
    yield
    results = list[Any](output.args[0])
    output.args = (tuple(results[: len(outputs)]),)
    for spec in outputs:
        spec.arg = copy.copy(spec.arg)  # It may be an input's too.
    for argument, result in zip([*(spec.arg for spec in outputs), *inner], results, strict=True):
        argument.name = getattr(result, "name", argument.name)
    program.graph_module.recompile()
