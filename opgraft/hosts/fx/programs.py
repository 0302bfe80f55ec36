"""Prepares an exported program for a graft, and restores its composite ops and signatures after."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from opgraft.hosts.fx import internals
from opgraft.hosts.fx.attention import is_pure
from opgraft.hosts.fx.grafter import PROVENANCE, Graft, erase_if_dead
from opgraft.hosts.fx.host import parts_of
from opgraft.hosts.fx.importer import barrier_at
from opgraft.hosts.fx.internals import assert_tensor_metadata, get_node_storage
from opgraft.hosts.fx.readers import READERS
from opgraft.hosts.fx.sizes import memory_order

aten = torch.ops.aten


def functionalize(program: ExportedProgram, table: Any = None) -> ExportedProgram:
    """A new program that writes nothing in place, as our passes need it."""
    try:
        with torch.no_grad():
            plain: ExportedProgram = program.run_decompositions({} if table is None else table)
    except AssertionError as error:
        raise ValueError(
            f"torch cannot make this program functional ({error}). It cannot if a buffer that is "
            "written has two names, as in transformers' static cache: export with strict=True"
        ) from error
    # Each would count as a reader of its tensor.
    for part in parts_of(plain.graph_module):
        for node in part.graph.find_nodes(op="call_function", target=assert_tensor_metadata):
            part.graph.erase_node(node)
    with preserving_signatures(plain):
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
def preserving_signatures(program: ExportedProgram) -> Iterator[None]:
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


class Composite(NamedTuple):
    original: Node
    """A copy outside the graph, whose arguments are in it."""
    inputs: list[Node]
    steps: list[Node]
    results: list[Any]


def decompose(graph: Graph, table: Mapping[Any, Any]) -> list[Composite]:
    """Decomposes the graph's composite ops as Inductor would."""
    nodes = [node for node in graph.nodes if _is_composite(node, table)]
    return [_inline(node, trace) for node in nodes if (trace := _traced(node, table))]


def recompose(graph: Graph, composites: Sequence[Composite], grafts: Sequence[Graft]) -> None:
    """Run as it is, a composite is one kernel, and its decomposition would be several."""
    replaced = {name: node for graft in grafts for name, (_, node) in graft.replacements.items()}
    # Last first, so that the inputs of each are still those that it was decomposed on.
    for original, inputs, steps, results in reversed(composites):
        now = [replaced.get(node.name, node) for node in inputs]
        used = {i: r for i, r in enumerate(results) if r in steps and not internals.is_erased(r)}
        if not used or any(s.name in replaced for s in steps) or any(map(internals.is_erased, now)):
            continue
        with graph.inserting_before(min(used.values())):
            pairs = dict(zip(original.all_input_nodes, now, strict=True))
            whole = graph.node_copy(original, pairs.__getitem__)
            for index, result in used.items():
                result.replace_all_uses_with(_part_of(whole, index))
        erase_if_dead(graph, list(steps))
    internals.stable_topological_sort(graph)


def _part_of(whole: Node, index: int) -> Node:
    if not isinstance(values := whole.meta["val"], list | tuple):
        return whole
    part = whole.graph.call_function(operator.getitem, (whole, index))
    part.meta = whole.meta | {"val": values[index]}
    return part


def _is_composite(node: Node, table: Mapping[Any, Any]) -> bool:
    op = node.target
    if getattr(op, "namespace", None) != "aten" or not isinstance(op, internals.OpOverload):
        return False
    if op.overloadpacket in READERS or not node.users or barrier_at(node):
        return False
    is_attention = op is torch.ops.aten.scaled_dot_product_attention.default
    is_known = all("val" in argument.meta for argument in (node, *node.all_input_nodes))
    decomposes = op in table or internals.can_decompose(op)()
    return is_known and decomposes and (is_attention or is_pure(node))


def _traced(node: Node, table: Mapping[Any, Any]) -> Graph | None:
    """None if its decomposition could not replace it."""
    inputs = node.all_input_nodes
    values = [argument.meta["val"] for argument in inputs]

    def call(*given: Any) -> Any:
        named = dict(zip(inputs, given, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), named.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    mode = internals.detect_fake_mode([node.meta["val"], *values])
    if not mode or not mode.shape_env:
        return None
    # A guard would narrow the program's sizes behind its back.
    with mode, mode.shape_env.suppress_guards(), internals.enable_python_dispatcher():
        # The tracer would take two nodes that share a fake tensor for one.
        detached = [value.detach() if torch.is_tensor(value) else value for value in values]
        try:
            module = make_fx(call, table)(*detached)
            if not all(is_pure(step) for step in _steps_of(module.graph)):
                module = make_fx(torch.func.functionalize(module), table)(*detached)
        except RuntimeError:
            return None  # A decomposition that asks about a size which depends on data.
    graph: Graph = module.graph
    graph.eliminate_dead_code()
    ours = map_arg(graph.output_node().args[0], lambda result: result.meta.get("val"))
    is_plain = all(step.op == "call_function" and is_pure(step) for step in _steps_of(graph))
    return graph if is_plain and _layouts(ours) == _layouts(node.meta["val"]) else None


def _steps_of(graph: Graph) -> list[Node]:
    return [step for step in graph.nodes if step.op not in ("placeholder", "output")]


def _layouts(values: Any) -> list[Any]:
    return [
        (value.dtype, memory_order(value)) if isinstance(value, torch.Tensor) else object()
        for value in (values if isinstance(values, list | tuple) else [values])
    ]


def _inline(node: Node, trace: Graph) -> Composite:
    graph, inputs = node.graph, node.all_input_nodes
    copies = dict(zip(trace.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        returned: Any = graph.graph_copy(trace, copies)
    steps = [copy for step, copy in copies.items() if step.op != "placeholder"]
    for step in steps:
        step.meta.update({key: node.meta[key] for key in PROVENANCE if key in node.meta})
    scratch = Graph()
    original = scratch.node_copy(node, {n: scratch.placeholder(n.name) for n in inputs}.__getitem__)

    if isinstance(returned, Node):
        node.replace_all_uses_with(returned)
        returned = [returned]
    for part in list[Any](node.users):
        part.replace_all_uses_with(returned[part.args[1]])
        graph.erase_node(part)
    graph.erase_node(node)
    erase_if_dead(graph, list(steps))
    return Composite(original, inputs, steps, list(returned))
