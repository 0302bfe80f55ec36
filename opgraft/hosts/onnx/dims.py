"""Dynamic sizes, and two strengths of equality between them.

Equal symbols are equal sizes. Symbols that nodes broadcast together are only *alike*: one of them
may be 1. Patterns match on alike sizes, and kernels broadcast as the nodes did.

The names in a file prove nothing: onnxruntime does not hold inputs to them, and users give one
name to different axes. They serve only as labels.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from opgraft.ir.types import Dim

Size = int | ir.SymbolicDim

SYMBOL = re.compile(r"_d\d+")
"""All symbols are generated, since the inference library would parse a file's own as formulas."""
_PRODUCT = re.compile(r"(\d+\*)?_d\d+(\*_d\d+)*")


class Count(NamedTuple):
    """The number of elements in a shape."""

    static: int
    factors: Counter[str]

    @classmethod
    def of(cls, sizes: Iterable[Size]) -> Count:
        texts = map(str, sizes)
        parts = [p for t in texts for p in (t.split("*") if _PRODUCT.fullmatch(t) else [t])]
        static = math.prod(int(part) for part in parts if part.isdigit())
        return cls(static, Counter(part for part in parts if not part.isdigit()))

    @property
    def size(self) -> Size:
        return math.prod(map(ir.SymbolicDim, self.factors.elements())) * self.static


class Dims:
    def __init__(self, context: ShapeInferenceContext) -> None:
        self._context = context
        self._labels: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._parents: dict[str, str] = {}
        self._sources: dict[str, frozenset[str]] = {}
        self._broadcasts: dict[frozenset[str], ir.SymbolicDim] = {}

    def fresh(self) -> ir.SymbolicDim:
        return self._context.new_symbolic_dim()

    def declared(self, size: Size) -> Size:
        """Our symbol for a size that the file states."""
        if isinstance(size, int) and size >= 0:
            return size
        self.label(symbol := self.fresh(), size)
        return symbol

    def label(self, size: Size, said: Size) -> None:
        # Some converters write -1 or ? for any unknown size.
        if not isinstance(said, int) and re.search(r"[^\W\d]", said.value or ""):
            self._labels.setdefault(self._root(str(size)), str(said.value))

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

    def origins(self, formula: str) -> set[str]:
        """The symbols that a size is computed from, through formulas and broadcasts."""
        found: set[str] = set()
        for symbol in SYMBOL.findall(formula):
            sources = self._sources.get(symbol, ())
            found |= set().union(*map(self.origins, sources)) if sources else {symbol}
        return found

    def liken(self, *sizes: Size) -> None:
        roots = [self._root(str(size)) for size in sizes if not isinstance(size, int)]
        best = min(roots, key=lambda r: (r not in self._names, r not in self._labels), default="")
        self._parents.update((root, best) for root in roots if root != best)

    def name(self, size: Size) -> Dim:
        """One name for all that are alike, in the file's words where it has some."""
        if isinstance(size, int):
            return size
        if (root := self._root(str(size))) not in self._names:
            label = self._labels.get(root, "?").replace("#", "_")
            self._uses[label] += 1
            self._names[root] = label if self._uses[label] == 1 else f"{label}#{self._uses[label]}"
        return self._names[root]

    def names_explain(self, source: Sequence[Size], result: Sequence[Size]) -> bool:
        """Whether a reshape regroups the same sizes, and their names tell each from the others."""
        count = Count.of(source)
        symbols = {*count.factors, *(str(s) for s in (*source, *result) if not isinstance(s, int))}
        return count == Count.of(result) and len({*map(self._root, symbols)}) == len(symbols)

    def _root(self, symbol: str) -> str:
        while symbol in self._parents:
            symbol = self._parents[symbol]
        return symbol
