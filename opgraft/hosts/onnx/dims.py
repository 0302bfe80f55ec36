"""Dynamic sizes, and two strengths of equality between them.

Equal symbols are equal sizes. Symbols that a node broadcasts together are only *alike*: equal
unless one of them is 1. Patterns match on alike sizes, and kernels broadcast as the nodes did.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from opgraft.ir.types import Dim

Size = int | ir.SymbolicDim

SYMBOL = re.compile(r"_d\d+")
"""All symbols are generated, since the inference library would parse a file's own as formulas."""


class Dims:
    def __init__(self, context: ShapeInferenceContext) -> None:
        self._context = context
        self._declared: dict[str, ir.SymbolicDim] = {}
        self._labels: dict[str, str] = {}
        self._parents: dict[str, str] = {}
        self._sources: dict[str, frozenset[str]] = {}
        self._broadcasts: dict[frozenset[str], ir.SymbolicDim] = {}

    def fresh(self) -> ir.SymbolicDim:
        return self._context.new_symbolic_dim()

    def declared(self, size: Size) -> Size:
        """Our symbol for a size that the file states."""
        if isinstance(size, int) and size >= 0:
            return size
        if isinstance(size, int) or not re.search(r"[^\W\d]", size.value or ""):
            return self.fresh()  # Some converters write -1 or ? for any unknown size.
        name = str(size.value)
        if name not in self._declared:
            self._declared[name] = self.fresh()
            self._labels[str(self._declared[name])] = name
        return self._declared[name]

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        distinct = list(dict.fromkeys(size for size in sizes if size != 1))
        static = [size for size in distinct if isinstance(size, int)]
        if static or len(distinct) <= 1:
            return (*static, *distinct, 1)[0]
        sources = frozenset().union(*(self._sources.get(str(s), {str(s)}) for s in distinct))
        if sources not in self._broadcasts:
            self._broadcasts[sources] = self.fresh()
            self._sources[str(self._broadcasts[sources])] = sources
        self.liken(*distinct, self._broadcasts[sources])
        return self._broadcasts[sources]

    def liken(self, *sizes: Size) -> None:
        roots = [self._root(str(size)) for size in sizes if not isinstance(size, int)]
        best = min(roots, key=lambda root: root not in self._labels, default="")
        self._parents.update((root, best) for root in roots if root != best)

    def name(self, size: Size) -> Dim:
        """One name for all that are alike, in the file's words where it has some."""
        if isinstance(size, int):
            return size
        root = self._root(str(size))
        return self._labels.get(root) or f"?{root.replace('_d', 'n')}"

    def _root(self, symbol: str) -> str:
        while symbol in self._parents:
            symbol = self._parents[symbol]
        return symbol
