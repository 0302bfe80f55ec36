"""Cuts a grafted call and the nodes that it replaced out of their graphs, to run side by side."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from opgraft.hosts.fx.grafter import Graft
from opgraft.verify.regions import region_of


class SubgraphPair(NamedTuple):
    tensors: list[Node]
    sizes: list[Node]
    """Nodes of the grafted graph. Both modules take the tensors and then the sizes."""
    original: GraphModule
    grafted: GraphModule
    """Both return a tensor for each node that the call replaced."""
    indices: list[int]
    """For each of those, the call's result that stands for it."""


def snapshot(graph: Graph) -> dict[str, Node]:
    """Copies of its nodes, by the names that they have in it."""
    copies: dict[Node, Node] = {}
    Graph().graph_copy(graph, copies)
    return {node.name: copy for node, copy in copies.items()}


def extract_pairs(
    old: Mapping[str, Node], after: Graph, grafts: Sequence[Graft]
) -> Iterator[SubgraphPair]:
    names = {node: node.name for node in after.nodes}
    replacements = (pair for graft in grafts for pair in graft.replacements.items())
    names |= {node: id_ for id_, (_, node) in replacements if node in names}
    new = {name: node for node, name in names.items()}
    old_reads = _reads({node: name for name, node in old.items()})
    new_reads = _reads({node: name for name, node in new.items()})
    positions = {name: position for position, name in enumerate(new)}

    def is_size(name: str) -> bool:
        return isinstance((new.get(name) or old[name]).meta.get("val"), torch.SymInt | int)

    order = {name: index for index, name in enumerate(old_reads)}
    for graft in grafts:

        def available(name: str, end: int = positions[graft.call.name]) -> bool:
            is_earlier = positions.get(name, end) < end
            return is_earlier and (is_size(name) or torch.is_tensor(new[name].meta.get("val")))

        # Where only another call reads a result, the node of the old shape is gone.
        parts = {user.args[1]: user for user in graft.call.users}
        results = {id_: index for id_, (index, _) in graft.replacements.items() if index in parts}
        substitutes = {id_: parts[index] for id_, index in results.items() if id_ not in new}
        reads = ChainMap({id_: [graft.call.name] for id_ in substitutes}, new_reads)
        region = region_of(list(results), old_reads, reads, order, available, is_size)
        inputs = sorted(region.inputs, key=is_size)
        yield SubgraphPair(
            [new[name] for name in inputs if not is_size(name)],
            [new[name] for name in inputs if is_size(name)],
            _module(old, inputs, region.original, results),
            _module(ChainMap(substitutes, new), inputs, region.rewritten, results),
            list(results.values()),
        )


def _reads(names: Mapping[Node, str]) -> dict[str, list[str]]:
    calls = (node for node in names if node.op == "call_function")
    return {names[node]: [names[read] for read in node.all_input_nodes] for node in calls}


def _module(
    nodes: Mapping[str, Node],
    inputs: Sequence[str],
    computed: Collection[str],
    results: Iterable[str],
) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    for index, name in enumerate(inputs):
        placeholder = graph.placeholder(f"input_{index}")
        if name in nodes:
            copies[nodes[name]] = placeholder
    for node in sorted({nodes[name] for name in computed}):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output([copies[nodes[name]] for name in results])
    return GraphModule(torch.nn.Module(), graph)
