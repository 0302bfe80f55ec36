"""Cleans up after a graft: rewires uses, removes dead nodes, and drops stale `value_info`."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft.hosts.onnx.dims import Size, Sizes
from opgraft.hosts.onnx.nodes import (
    Names,
    attribute,
    graph_of,
    innermost_first,
    is_read,
    kind_of,
    static_shape,
    subgraphs,
)
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.writer import Writer

_MOST_ANCESTORS = 256


def remove_dead(values: Iterable[ir.Value]) -> list[ir.Node]:
    """Removes the unused `values`, and what fed only them. Returns the removed nodes."""
    # Each waits its turn once, since asking for a value's readers takes as long as they are many.
    pending, removed = OrderedDict.fromkeys(values), dict[ir.Node, None]()
    while pending:
        value, _ = pending.popitem(last=False)
        node = value.producer()
        if node is None:
            if value.is_initializer() and not is_read(value) and not value.is_graph_input():
                del graph_of(value).initializers[value.name]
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


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """`new` gets the name, the metadata and the uses of `old`."""
    take_name(old, new)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def take_name(old: ir.Value, new: ir.Value) -> None:
    old.name, new.name = new.name, old.name
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta.update(old.meta)  # Its quantisation annotation.
    old.meta.clear()


def replace_all_uses(replacements: Mapping[ir.Value, ir.Value], graph: ir.Graph) -> None:
    """Rewires the uses of many values at once. One by one, that would be quadratic."""
    for node in dict.fromkeys(use.node for old in replacements for use in old.uses()):
        _set_inputs(node, [value and replacements.get(value, value) for value in node.inputs])
    if not replacements.keys().isdisjoint(graph.outputs):
        graph.outputs[:] = [replacements.get(value, value) for value in graph.outputs]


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
    shape_only: dict[ir.Node, None] = {}  # Those that are read only for a shape.
    for node in reversed(nodes):
        readers = [use.node for value in node.outputs for use in value.uses()]
        is_output = any(value.is_graph_output() for value in node.outputs)
        is_unread = all(kind_of(reader) == "Shape" or reader in shape_only for reader in readers)
        if node in removable and readers and is_unread and not is_output:
            shape_only[node] = None

    released = []
    for value in (value for node in shape_only for value in node.outputs):
        for reader in [node for node in value.consumers() if kind_of(node) == "Shape"]:
            asked = slice(attribute(reader, "start"), attribute(reader, "end"))
            shape = shapes.sizes_of(value) or []
            sizes = [_source_of(size, value, shape_only, shapes) for size in shape]
            known = [size for size in sizes[asked] if size is not None]
            if len(known) == len(sizes[asked]) and reader.graph is not None:
                writer = Writer(like.opset, like.names, reader.graph.append)
                replace_value(reader.outputs[0], writer.vector(known))
                released.append(reader.outputs[0])
    return released


def _source_of(
    size: Size, value: ir.Value, shape_only: Collection[ir.Node], shapes: Shapes
) -> int | tuple[ir.Value, int] | None:
    """The size, or an axis that has it. Only an ancestor is sure to be computed in time."""
    if isinstance(size, int):
        return size
    pending, seen = deque([value]), {value}
    while pending and len(seen) < _MOST_ANCESTORS:
        ancestor = pending.popleft()
        node, sizes = ancestor.producer(), shapes.sizes_of(ancestor) or []
        if node not in shape_only and size in sizes:
            return ancestor, sizes.index(size)
        sources = [v for v in (node.inputs if node else ()) if v is not None and v not in seen]
        seen.update(sources)
        pending += sources
    return None


def keep_only_proved(model: ir.Model, shapes: Shapes, names: Names) -> None:
    """Drops the declared shapes that nothing proves.

    onnxruntime's optimiser and memory planner trust them. A stale one that did the source no harm
    could meet our nodes, for which it infers nothing, or their function bodies.
    """
    stated_shapes = _StatedShapes(model, shapes)
    for graph in innermost_first(model.graph):
        inputs = graph.inputs if graph is not model.graph else ()
        for value in [*inputs, *(value for node in graph for value in node.outputs)]:
            if value.shape is None or not isinstance(value.type, ir.TensorType):
                continue
            if not value.is_graph_output():
                value.shape = stated_shapes.proved_part(value)
            elif value.uses() and value.producer() and not stated_shapes.holds(value):
                writer = Writer(model.opset_imports.get("", 0), names, graph.append)
                _isolate_output(value, writer, shapes.sizes_of(value))


class _StatedShapes:
    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self._shapes = shapes
        self._named: dict[str, object] = {}
        """For each name of a dynamic size, what it stood for where it was first seen."""
        for value in model.graph.inputs:
            self.proved_part(value)

    def holds(self, value: ir.Value) -> bool:
        """Whether its stated rank and static sizes are proved."""
        sizes, stated = self._shapes.sizes_of(value), [*(value.shape or ())]
        if sizes is None or len(sizes) != len(stated):
            return False
        pairs = zip(sizes, stated, strict=True)
        return all(size == dim for size, dim in pairs if isinstance(dim, int) and dim >= 0)

    def proved_part(self, value: ir.Value) -> ir.Shape | None:
        sizes, stated = self._shapes.sizes_of(value), [*(value.shape or ())]
        if sizes is None or len(sizes) != len(stated):
            return None if sizes is None else static_shape(sizes)
        kept = [*map(self._kept, sizes, stated)]
        return value.shape if kept == stated else ir.Shape(kept)

    def _kept(self, size: Size, dim: Size) -> Size:
        """onnxruntime takes sizes of one name to be equal, and lets them share memory."""
        if isinstance(size, int):
            return size
        if isinstance(dim, ir.SymbolicDim) and dim.value:
            meaning = self._shapes.as_declared(size)
            if self._named.setdefault(dim.value, meaning) == meaning:
                return dim
        return ir.SymbolicDim(None)


def _isolate_output(output: ir.Value, writer: Writer, sizes: Sizes | None) -> None:
    """An output keeps what it states, and the nodes that read it get a value that does not."""
    copy = writer.node("Identity", output)
    replace_value(output, copy)
    for node, index in list(copy.uses()):
        node.replace_input_with(index, output)
    output.shape = None if sizes is None else static_shape(sizes)
