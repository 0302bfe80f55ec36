"""Finds the ways in which a formula's terms can be laid over the ops that compute one value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.activations import ACTIVATIONS
from opgraft.ir.formula import TERM_OPS, Term, squared_deviation
from opgraft.ir.types import type_of, widens
from opgraft.passes.activations import Chain
from opgraft.passes.values import constant_of, producer, unreshaped, unwidened

_MOST_SOURCES = 32
"""How many values before an activation's result are tried as its argument."""

_Place = SSAValue | Operation
"""An op stands for the product of its matmul, before the addend."""


class Overlay(NamedTuple):
    leaves: Mapping[str, Any] = {}
    """The value of each tensor and number so far."""
    ops: frozenset[Operation] = frozenset()
    terms: frozenset[Term] = frozenset()

    def covering(self, term: Term, *ops: Operation) -> Overlay:
        return Overlay(self.leaves, self.ops.union(ops), self.terms | {term})


class Unifier:
    def __init__(self, result_dtype: str) -> None:
        self.result_dtype = result_dtype
        self.closest, self.why_not = Overlay(), ""
        """The overlay that got furthest before it failed, and what stopped it."""

    def overlays(self, term: Term, place: _Place, so_far: Overlay) -> Iterator[Overlay]:
        if not term.operands:
            yield from self._leaf(term, place, so_far)
        elif term.kind in ("add", "mul"):
            yield from self._in_any_order(term, place, so_far)
        elif term.kind in ACTIVATIONS:
            yield from self._activation(term, place, so_far)
        else:
            op = self._op_at(place)
            if term.kind == "variance" and isinstance(op, core.Mean):
                spelled_out = Term("mean", squared_deviation(*term.operands))
                yield from self.overlays(spelled_out, place, so_far.covering(term))
            elif (operands := _operands_as(term.kind, op, place)) is None:
                self._differs(term, place, so_far)
            else:
                yield from self._in_order(term.operands, operands, so_far.covering(term, op))

    def _in_order(
        self, terms: Sequence[Term], places: Sequence[_Place], so_far: Overlay
    ) -> Iterator[Overlay]:
        if not terms:
            yield so_far
            return
        for overlay in self.overlays(terms[0], places[0], so_far):
            yield from self._in_order(terms[1:], places[1:], overlay)

    def _in_any_order(self, term: Term, place: _Place, so_far: Overlay) -> Iterator[Overlay]:
        """A sum or a product, however it is bracketed."""

        def assigned(terms: list[Term], free: list[_Place], before: Overlay) -> Iterator[Overlay]:
            if not terms:
                yield before
            for chosen in dict.fromkeys(free):
                rest = free.copy()
                rest.remove(chosen)
                for overlay in self.overlays(terms[0], chosen, before):
                    yield from assigned(terms[1:], rest, overlay)

        # A leaf fits anything, so it takes what the others leave.
        terms = sorted(_flattened(term), key=lambda part: not part.operands)
        splits = list(self._splits(place, term.kind, len(terms)))
        if not splits:
            self._differs(term, place, so_far)
        for places, ops in splits:
            yield from assigned(terms, places, so_far.covering(term, *ops))

    def _splits(
        self, place: _Place, kind: str, count: int
    ) -> Iterator[tuple[list[_Place], list[Operation]]]:
        """Each way to see a value as the sum or product of `count` others, with the ops between."""
        op = self._op_at(place)
        if count == 1:
            yield [place], []
        elif sides := _operands_as(kind, op, place):
            for first in range(count - 1, 0, -1):
                for left, left_ops in self._splits(sides[0], kind, first):
                    for right, right_ops in self._splits(sides[1], kind, count - first):
                        yield left + right, [op, *left_ops, *right_ops]

    def _activation(self, term: Term, place: _Place, so_far: Overlay) -> Iterator[Overlay]:
        result = self._op_at(place).results[0] if isinstance(place, SSAValue) else None
        sources, found = list[SSAValue]([result] if result else []), False
        for source in sources:
            chain = Chain(source)
            if result and result in chain.values[1:] and chain.identify([result]) == term.kind:
                covered, found = so_far.covering(term, *chain.ops_behind([result])), True
                yield from self.overlays(term.operands[0], source, covered)
            if step := producer(source, (core.Elementwise, core.Binary, core.Cast)):
                new = (v for v in step.operands if constant_of(v) is None and v not in sources)
                sources += dict.fromkeys(new) if len(sources) < _MOST_SOURCES else ()
        if not found:
            self._differs(term, place, so_far)

    def _leaf(self, term: Term, place: _Place, so_far: Overlay) -> Iterator[Overlay]:
        if not isinstance(place, SSAValue):
            return
        number, name = constant_of(place), term.leaf
        value = unwidened(place) if number is None else number
        if term.kind == "constant":
            if number == term.leaf:
                yield so_far
            else:
                self._differs(term, place, so_far)
        elif term.is_scalar != (number is not None):
            found = "a tensor" if number is None else f"the number {number:g}"
            self._fails(so_far, f"{name} is {found} here, and a {term.kind} in the formula")
        elif (earlier := so_far.leaves.get(name, value)) == value:
            yield so_far._replace(leaves={**so_far.leaves, name: value})
        elif number is None:
            self._fails(so_far, f"it has two tensors where the formula has {name} twice")
        else:
            self._fails(so_far, f"{name} is {earlier:g} in one place, and {number:g} in another")

    def _op_at(self, place: _Place) -> Operation:
        """Before any widening, and any rounding to the result's type."""
        while isinstance(place, SSAValue) and (op := producer(place, core.Cast)):
            source, dtype = type_of(op.input).dtype, op.type.dtype
            if not widens(source, dtype) and (source, dtype) != ("fp32", self.result_dtype):
                break
            place = op.input
        return place if isinstance(place, Operation) else cast(Operation, place.owner)

    def _differs(self, term: Term, place: _Place, so_far: Overlay) -> None:
        wanted = f"the number {term.leaf:g}" if term.kind == "constant" else f"`{term.kind}`"
        if term.kind in ("add", "mul") and (count := len(_flattened(term))) > 2:
            wanted += f" of {count} values"
        self._fails(so_far, f"it has {_called(self._op_at(place))} where the formula has {wanted}")

    def _fails(self, so_far: Overlay, why: str) -> None:
        def progress(overlay: Overlay) -> tuple[int, int]:
            return len(overlay.terms), len(overlay.leaves)

        if progress(so_far) > progress(self.closest):
            self.closest, self.why_not = so_far, why


def _flattened(term: Term) -> list[Term]:
    parts = (_flattened(part) if part.kind == term.kind else [part] for part in term.operands)
    return [part for several in parts for part in several]


def _operands_as(kind: str, op: Operation, place: _Place) -> Sequence[_Place] | None:
    """None unless the op is a step of this kind."""
    if product := _matmul_of(op):
        *factors, addend = product
        if addend and place is not op:
            return (op, addend) if kind == "add" else None
        return factors if kind == "matmul" else None
    match op:
        case core.Square() if kind == "mul":
            return op.input, op.input
        case core.Reshape() if kind == "transpose":
            shape = type_of(op.input).shape
            is_vector = len(shape) == 2 and 1 in shape and op.type.shape == shape[::-1]
            return op.operands if is_vector else None
        case core.Matmul():
            return None
        case core.Transpose() if op.attrs.axes != (1, 0):
            return None
        case core.Reduction() if op.attrs.axes != (op.type.rank - 1,):
            return None
    return op.operands if type(op) is TERM_OPS[kind] else None


def _matmul_of(op: Operation) -> tuple[SSAValue, SSAValue, SSAValue | None] | None:
    """Its factors and addend, also through the flattening of tokens that torch puts around it."""
    if isinstance(op, core.Matmul):
        return (op.lhs, op.rhs, op.addend) if op.attrs == core.Scales() else None
    inner = producer(op.input, core.Matmul) if isinstance(op, core.Reshape) else None
    if not inner or inner.attrs != core.Scales() or type_of(inner.rhs).rank != 2:
        return None
    x, shape = unreshaped(inner.lhs), type_of(op.results[0]).shape
    is_bias = not inner.addend or type_of(inner.addend).rank <= 1
    is_undone = type_of(x).shape == (*shape[:-1], type_of(inner.lhs).shape[-1])
    return (x, inner.rhs, inner.addend) if is_undone and is_bias else None


def _called(op: Operation) -> str:
    match op:
        case core.Constant():
            return f"the number {op.attrs.value:g}"
        case core.Input():
            return "an input"
        case core.Opaque():
            return op.attrs.op if " " in op.attrs.op else f"`{op.attrs.op.partition('.')[0]}`"
        case core.Cast():
            return f"a cast to {op.type.dtype}"
        case core.Reduction() if op.attrs.axes != (op.type.rank - 1,):
            return f"`{op.name.removeprefix('core.')}` over another axis"
        case core.Matmul() if op.addend or op.attrs != core.Scales():
            return "`matmul` with a bias or a scale"
    return f"`{op.name.removeprefix('core.')}`"
