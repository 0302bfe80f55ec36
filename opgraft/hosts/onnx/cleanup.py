"""Removes what a graft left dead."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft.hosts.onnx.dims import Size
from opgraft.hosts.onnx.nodes import attribute, home_of, is_read, kind_of, subgraphs
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.writer import Writer

_MOST_WITNESSES = 256


def sweep(values: Iterable[ir.Value]) -> list[ir.Node]:
    """Removes the `values` that nothing reads, and what fed them. Returns the nodes that went."""
    # Each waits its turn once, since asking for a value's readers takes as long as they are many.
    pending, removed = OrderedDict.fromkeys(values), dict[ir.Node, None]()
    while pending:
        value, _ = pending.popitem(last=False)
        node = value.producer()
        if node is None:
            if value.is_initializer() and not is_read(value) and not value.is_graph_input():
                del home_of(value).initializers[value.name]
        elif node.graph is not None and node not in removed and not any(map(is_read, node.outputs)):
            if list(subgraphs(node)):
                continue
            pending.update((source, None) for source in node.inputs if source is not None)
            _set_inputs(node, [None] * len(node.inputs))
            removed[node] = None
    by_graph: dict[Any, list[ir.Node]] = defaultdict(list)
    for node in removed:
        by_graph[node.graph].append(node)
    for graph, nodes in by_graph.items():
        graph.remove(nodes)
    return list(removed)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """`new` gets the name, the notes and the readers of `old`."""
    take_name(old, new)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def take_name(old: ir.Value, new: ir.Value) -> None:
    old.name, new.name = new.name, old.name
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta.update(old.meta)  # Its quantisation annotation.
    old.meta.clear()


def redirect(heirs: Mapping[ir.Value, ir.Value], graph: ir.Graph) -> None:
    """Gives the readers of many values to their heirs. One by one, that would be quadratic."""
    for node in dict.fromkeys(use.node for old in heirs for use in old.uses()):
        _set_inputs(node, [value and heirs.get(value, value) for value in node.inputs])
    if not heirs.keys().isdisjoint(graph.outputs):
        graph.outputs[:] = [heirs.get(value, value) for value in graph.outputs]


def _set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    """onnx-ir's own methods copy all of a node's inputs to change one."""
    for index, (old, new) in enumerate(zip(node.inputs, inputs, strict=True)):
        if old is not new and old is not None:
            old._remove_usage(node, index)
        if old is not new and new is not None:
            new._add_usage(node, index)
    node._inputs = tuple(inputs)


def release_shapes(
    nodes: list[ir.Node], removable: Collection[ir.Node], shapes: Shapes, like: Writer
) -> list[ir.Value]:
    """Frees the nodes that run only so that a shape can be read. Returns what it left unread.

    `nodes` are in their order, and `removable` says which of them only compute values.
    """
    measured: dict[ir.Node, None] = {}  # Those that are read only for a shape.
    for node in reversed(nodes):
        readers = [use.node for value in node.outputs for use in value.uses()]
        is_output = any(value.is_graph_output() for value in node.outputs)
        is_unread = all(kind_of(reader) == "Shape" or reader in measured for reader in readers)
        if node in removable and readers and is_unread and not is_output:
            measured[node] = None

    released = []
    for value in (value for node in measured for value in node.outputs):
        for reader in [node for node in value.consumers() if kind_of(node) == "Shape"]:
            asked = slice(attribute(reader, "start"), attribute(reader, "end"))
            sizes = [
                _source_of(size, value, measured, shapes) for size in (shapes.sizes_of(value) or [])
            ]
            known = [size for size in sizes[asked] if size is not None]
            if len(known) == len(sizes[asked]) and reader.graph is not None:
                writer = Writer(like.opset, like.names, reader.graph.append)
                take_over(reader.outputs[0], writer.vector(known))
                released.append(reader.outputs[0])
    return released


def _source_of(
    size: Size, value: ir.Value, measured: Collection[ir.Node], shapes: Shapes
) -> int | tuple[ir.Value, int] | None:
    """The size, or an axis that has it. Only an ancestor is sure to be computed in time."""
    if isinstance(size, int):
        return size
    pending, seen = deque([value]), {value}
    while pending and len(seen) < _MOST_WITNESSES:
        witness = pending.popleft()
        node, sizes = witness.producer(), shapes.sizes_of(witness) or []
        if node not in measured and size in sizes:
            return witness, sizes.index(size)
        sources = [v for v in (node.inputs if node else ()) if v is not None and v not in seen]
        seen.update(sources)
        pending += sources
    return None
