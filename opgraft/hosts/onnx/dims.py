"""Dynamic sizes, and two strengths of equality between them.

Equal symbols are equal sizes. Symbols that nodes broadcast together are only *compatible*: one of
them may be 1. Patterns match on compatible sizes, and kernels broadcast as the nodes did.

The names in a file prove nothing: onnxruntime does not hold inputs to them, and users give one
name to different axes. They serve only as labels.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from opgraft.ir.types import Dim

Size = int | ir.SymbolicDim
Sizes = list[Size]

SYMBOL = re.compile(r"_d\d+")
"""All symbols are generated, since the inference library would parse a file's own as formulas."""
_PRODUCT = re.compile(r"(\d+\*)?_d\d+(\*_d\d+)*")
_POLYNOMIAL = re.compile(r"[_d\d*+() ]{1,200}")
_MOST_SOURCES = 64


def simplified(size: Size) -> Size:
    """Where symbols cancel, arithmetic still gives a formula."""
    is_number = isinstance(size, int) or str(size).removeprefix("-").isdigit()
    return int(size if isinstance(size, int) else str(size)) if is_number else size


def is_size(size: Size | None) -> TypeGuard[Size]:
    """Whether it is a count, or sums and products of sizes.

    Any other formula may be negative, or was simplified as if no size could be 0.
    """
    return size is not None and bool(_POLYNOMIAL.fullmatch(str(size)))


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
        self._declared: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._parents: dict[str, str] = {}
        self._sources: dict[str, frozenset[str]] = {}
        self._broadcasts: dict[frozenset[str], ir.SymbolicDim] = {}

    def fresh(self) -> ir.SymbolicDim:
        return self._context.new_symbolic_dim()

    def or_fresh(self, size: Size | None) -> Size:
        """A new symbol for what is not known, or not to be relied on."""
        return simplified(size) if is_size(size) else self.fresh()

    def declared(self, size: Size) -> Size:
        """Our symbol for a size that the file states."""
        if isinstance(size, int) and size >= 0:
            return size
        self.label(symbol := self.fresh(), size)
        self._declared[str(symbol)] = repr(self._labels.get(str(symbol), symbol))
        return symbol

    def is_fed(self, size: Size) -> bool:
        """Whether it is a dynamic axis of an input."""
        return str(size) in self._declared

    def as_declared(self, size: Size) -> str:
        """The same for sizes that are equal if the inputs' axes of one name are."""
        return SYMBOL.sub(lambda found: self._declared.get(found[0], found[0]), str(size))

    def label(self, size: Size, stated: Size) -> None:
        # Some converters write -1 or ? for any unknown size.
        if not isinstance(stated, int) and re.search(r"[^\W\d]", stated.value or ""):
            self._labels.setdefault(self._root(str(size)), str(stated.value))

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        distinct = list(dict.fromkeys(size for size in sizes if size != 1))
        static = [size for size in distinct if isinstance(size, int)]
        if len(static) > 1:
            raise ValueError("the sizes do not broadcast")
        if static or len(distinct) <= 1:
            return (*static, *distinct, 1)[0]
        sources = frozenset().union(*(self._sources.get(str(s), {str(s)}) for s in distinct))
        if sources not in self._broadcasts:
            self._broadcasts[sources] = symbol = self.fresh()
            if len(sources) <= _MOST_SOURCES:
                self._sources[str(symbol)] = sources
            if len(meanings := {*map(self.as_declared, distinct)}) == 1:
                self._declared[str(symbol)] = meanings.pop()
        self.mark_compatible(*distinct, self._broadcasts[sources])
        return self._broadcasts[sources]

    def factors(self, sizes: Iterable[Size | None]) -> set[str]:
        """A product or a broadcast of dynamic sizes is 0 if and only if one of these is."""
        own = Count.of(size for size in sizes if size is not None).factors
        parts = (part for factor in own for part in self._sources.get(factor, [factor]))
        return {*Count.of(map(ir.SymbolicDim, parts)).factors}

    def mark_compatible(self, *sizes: Size) -> None:
        roots = [self._root(str(size)) for size in sizes if not isinstance(size, int)]
        best = min(roots, key=lambda r: (r not in self._names, r not in self._labels), default="")
        self._parents.update((root, best) for root in roots if root != best)

    def name(self, size: Size) -> Dim:
        """One name for all that are compatible, in the file's words where it has some."""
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
        path = []
        while symbol in self._parents:
            path.append(symbol)
            symbol = self._parents[symbol]
        self._parents.update(dict.fromkeys(path, symbol))
        return symbol
