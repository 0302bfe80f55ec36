"""The result of a `Reshape`, and what it shows about other sizes that the node runs at all.

A computed size may be 0, which there means "copy this axis". And torch takes the sizes beside a
-1 from any input that names them, so only a later node may show what the -1 comes to.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from opgraft.hosts.onnx.dims import Count, Dims, Size, Sizes, is_size
from opgraft.hosts.onnx.nodes import attribute


class _Ambiguity(NamedTuple):
    """A result has the sizes that were `asked` for, or those `copied` if that of `axis` is 0."""

    axis: int
    asked: Sizes
    copied: list[Size | None]


class _Quotient(NamedTuple):
    """A -1 that does not cancel. There is none if one of the `divisors` is 0."""

    symbol: Size
    divisors: set[str]
    nodes: list[ir.Node]


class Reshapes:
    def __init__(self, dims: Dims, main: ir.Graph) -> None:
        """Only the nodes of `main` run once in every run, so only they show anything."""
        self._dims, self._main = dims, main
        self._ambiguities: dict[tuple[ir.Value, object], _Ambiguity] = {}
        self._quotients: dict[str, _Quotient] = {}
        """By their formula, and by their symbol."""
        self._solved: dict[ir.Node, int] = {}
        self._nonzero: set[str] = set()
        self._has_ambiguity = False

    @property
    def knows_more(self) -> bool:
        """Whether earlier nodes would now get better shapes."""
        return bool(self._solved or (self._has_ambiguity and self._nonzero))

    def sizes(
        self, node: ir.Node, shadow: ir.Node, source: Sizes | None, target: list[Size | None]
    ) -> Sizes:
        result, copies = shadow.outputs[0], not attribute(shadow, "allowzero")
        infers = [size == -1 for size in target]
        asked: list[Size | None] = []
        ambiguous = []
        for axis, size in enumerate(target):
            may_copy = copies and (source is None or axis < len(source))
            old = source[axis] if source and may_copy else None
            size = self._solved.get(node, size) if infers[axis] else size
            asked.append(old if may_copy and size == 0 else size if is_size(size) else None)
            if may_copy and is_size(size) and self._may_copy(source, target, axis):
                ambiguous.append(axis)
        sure = [None if axis in ambiguous else size for axis, size in enumerate(asked)]
        sizes = self._completed(node, source, sure, any(infers))
        intended = self._completed(node, source, asked, any(infers)) if ambiguous else sizes
        for axis in ambiguous:
            self._dims.mark_compatible(sizes[axis], intended[axis])
            self._has_ambiguity = True
        if source and len(ambiguous) == 1:
            is_empty = self._dims.factors([asked[ambiguous[0]]]) <= self._dims.factors(source)
            rest = 0 if is_empty else None
            copied = [rest if infer else size for size, infer in zip(asked, infers, strict=True)]
            copied[ambiguous[0]] = source[ambiguous[0]]
            self._ambiguities[result, node.graph] = _Ambiguity(ambiguous[0], intended, copied)
        if node.graph is self._main:
            if copies and any(infers):
                beside = (size for axis, size in enumerate(sizes) if not infers[axis])
                self._nonzero |= self._dims.factors(beside)
            self._solve(source or (), sizes)
        return sizes

    def disambiguate(self, node: ir.Node, operands: Sequence[ir.Value | None]) -> None:
        """They broadcast. If a copied axis would not, it was not copied in any run that ends."""
        for value in operands:
            if value is not None and (ambiguity := self._ambiguities.get((value, node.graph))):
                others = (v.shape for v in operands if v is not None and v is not value)
                if any(self._clashes(ambiguity, [*shape]) for shape in others if shape):
                    value.shape = ir.Shape(ambiguity.asked)

    def _may_copy(self, source: Sizes | None, target: list[Size | None], axis: int) -> bool:
        """Whether a computed size of 0 could give an axis that is not empty."""
        factors = self._dims.factors
        if not (zeros := factors(target[axis : axis + 1]) - self._nonzero):
            return False
        if source is None or zeros <= factors([source[axis]]):
            return source is None
        # An empty source needs another empty axis in the result.
        rest = [*target[:axis], source[axis], *target[axis + 1 :]]
        is_full = all(is_size(size) and size != 0 for size in rest)
        return not (is_full and factors(rest) <= self._nonzero and zeros <= factors(source))

    def _clashes(self, ambiguity: _Ambiguity, other: Sizes) -> bool:
        zeros = self._dims.factors([ambiguity.asked[ambiguity.axis]])
        for axis in range(-min(len(other), len(ambiguity.copied)), 0):
            copied = ambiguity.copied[axis]
            size = 0 if zeros <= self._dims.factors([other[axis]]) else other[axis]
            if isinstance(copied, int) and isinstance(size, int) and 1 != copied != size != 1:
                return True
        return False

    def _completed(
        self, node: ir.Node, source: Sizes | None, sizes: list[Size | None], infers: bool
    ) -> Sizes:
        """The element count stays, which gives one size if the others cannot be 0.

        Beside a -1 they cannot, but under `allowzero` onnxruntime then counts each 0 as 1.
        """
        if source is None or sum(size is None for size in sizes) != 1:
            return [*map(self._dims.or_fresh, sizes)]
        before, rest = Count.of(source), Count.of(size for size in sizes if size is not None)
        last: Size | None = None
        if rest.static and not before.static % rest.static and rest.factors <= before.factors:
            if infers or not rest.factors:
                last = Count(before.static // rest.static, before.factors - rest.factors).size
            if rest.factors and attribute(node, "allowzero") and isinstance(last, ir.SymbolicDim):
                self._dims.mark_compatible(last, last := self._dims.fresh())
        elif infers and node.graph is self._main:
            new = _Quotient(self._dims.fresh(), {*rest.factors}, [])
            quotient = self._quotients.setdefault(f"{before} / {rest}", new)
            self._quotients[str(last := quotient.symbol)] = quotient
            quotient.nodes.append(node)
        return [self._dims.or_fresh(last if size is None else size) for size in sizes]

    def _solve(self, source: Sequence[Size], sizes: Sizes) -> None:
        """A reshape to static sizes may leave a quotient only one value."""
        before, after = Count.of(source), Count.of(sizes)
        left = [*(before.factors - after.factors).elements()]
        quotient = self._quotients.get(left[0]) if len(left) == 1 else None
        cancels = after.factors <= before.factors and before.static
        if quotient and cancels and {*after.factors} <= quotient.divisors:
            self._solved |= dict.fromkeys(quotient.nodes, after.static // before.static)
