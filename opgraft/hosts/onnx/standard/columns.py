"""Proves which columns of a cos/sin cache are equal, whatever the inputs of the graph."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.grafter import Scope
from opgraft.hosts.onnx.nodes import attribute, kind_of
from opgraft.ir import core
from opgraft.ir.op import host_ids
from opgraft.ir.types import TensorType, type_of

Labels = list[Hashable]
"""One for each column. Columns of one value that have equal labels are equal."""


class Columns:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._labels: dict[SSAValue, Labels] = {}

    def of(self, value: SSAValue) -> Labels:
        """`value` has a static width."""
        if value not in self._labels:
            found = self._derived(value) or list(range(_width(value)))
            numbers: dict[Hashable, int] = {}
            self._labels[value] = [numbers.setdefault(label, len(numbers)) for label in found]
        return self._labels[value]

    def _derived(self, value: SSAValue) -> Labels | None:
        op, width = value.owner, _width(value)
        if view := self._scope.view_of(value):
            columns = view.source()().reshape(-1, width).T
            return [hashlib.sha256(c.tobytes()).digest() for c in columns]
        sources = getattr(op, "operands", ())
        if not sources or not _width(sources[0]):
            return None
        last, source = type_of(value).rank - 1, sources[0]
        match op:
            case core.Elementwise() | core.Cast() if all(map(_width, sources)):
                return list(zip(*(self._repeated(v, width) for v in sources), strict=True))
            case core.Broadcast():
                return self._repeated(source, width)
            case core.Transpose() if op.attrs.axes[-1] == last:
                return self.of(source)
            case core.Slice():
                part = slice(op.attrs.start, op.attrs.stop, op.attrs.step)
                return self.of(source)[part if op.attrs.axis == last else slice(None)]
            case core.Concat() if op.attrs.axis == last and all(map(_width, sources)):
                return [(part, label) for part in sources for label in self.of(part)]
            case core.Reshape() if width % _width(source) == 0:
                return [(row, c) for row in range(width // _width(source)) for c in self.of(source)]
            case core.Opaque() if host_ids(value):
                node = self._scope.values[host_ids(value)[0]].producer()
                return self._through(node, source, width) if node else None
        return None

    def _through(self, node: ir.Node, source: SSAValue, width: int) -> Labels | None:
        """For a node that the IR does not know. `source` is its first input."""
        kind, rank, integers = kind_of(node), type_of(source).rank, self._scope.shapes.integers
        if kind in ("Cos", "Sin", "Tile", "Expand"):
            return self._repeated(source, width)
        if kind == "Slice":
            axes = integers(node.inputs[3]) if len(node.inputs) > 3 else None
            return self.of(source) if axes and all(a % rank != rank - 1 for a in axes) else None
        if kind != "Gather" or not rank:
            return None
        if attribute(node, "axis", 0) % rank != rank - 1:
            return self.of(source)
        indices = integers(node.inputs[1])
        return [self.of(source)[i] for i in indices] if indices and len(indices) == width else None

    def _repeated(self, value: SSAValue, width: int) -> Labels:
        return self.of(value) * (width // _width(value))


def _width(value: SSAValue) -> int:
    """0 unless it is static."""
    shape = value.type.shape if isinstance(value.type, TensorType) else ("",)
    return next((size if isinstance(size, int) else 0 for size in reversed(shape)), 1)
