"""Unifies a formula with the ops that compute one value, through their casts and reshapes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from xdsl.ir import Operation, SSAValue

from opgraft.ir import core
from opgraft.ir.activations import ACTIVATIONS
from opgraft.ir.formula import TERM_OPS, Term, squared_deviation
from opgraft.ir.types import Shape, type_of, widens
from opgraft.passes.activations import Chain
from opgraft.passes.values import constant_of, producer, unwidened

_MOST_SOURCES = 32
"""How many values before an activation's result are tried as its argument."""

_MOST_TRIES = 20_000
"""The orders of a long sum grow factorially."""

_POWERS: dict[type, float] = {core.Square: 2.0, core.Sqrt: 0.5, core.Rsqrt: -0.5}


class Binding(NamedTuple):
    leaves: Mapping[str, Any] = {}
    """The value of each tensor and number so far."""
    ops: frozenset[Operation] = frozenset()
    terms: frozenset[Term] = frozenset()
    is_a_guess: bool = False
    """Whether it takes a scale for 1. Its failure then tells the user nothing."""

    def covering(self, term: Term, *ops: Operation) -> Binding:
        return self._replace(ops=self.ops.union(ops), terms=self.terms | {term})


class Unifier:
    def __init__(self, result_dtype: str) -> None:
        self.result_dtype, self._tries = result_dtype, 0
        self.closest, self.why_not = Binding(), ""
        """The binding that got furthest before it failed, and what stopped it."""

    def bindings(self, term: Term, place: Place, so_far: Binding) -> Iterator[Binding]:
        self._tries += 1
        if self._tries > _MOST_TRIES:
            self.why_not = "the formula's sums and products have too many orders to try"
        elif not term.operands:
            yield from self._leaf(term, place, so_far)
        elif term.kind in ("add", "mul"):
            yield from self._in_any_order(term, place, so_far)
        elif term.kind in ACTIVATIONS:
            yield from self._activation(term, place, so_far)
        else:
            op = self._op_at(place)
            if term.kind == "variance" and isinstance(op, core.Mean):
                spelled_out = Term("mean", squared_deviation(*term.operands))
                yield from self.bindings(spelled_out, place, so_far.covering(term))
            elif term.kind == "pow" and type(op) in _POWERS and term.operands[1].kind == "number":
                base, exponent = term.operands
                for binding in self._bound(exponent, _POWERS[type(op)], so_far.covering(term, op)):
                    yield from self.bindings(base, op.operands[0], binding)
            elif (operands := _operands_as(term.kind, op, place)) is None:
                self._differs(term, place, so_far)
            else:
                yield from self._in_order(term.operands, operands, so_far.covering(term, op))

    def _in_order(
        self, terms: Sequence[Term], places: Sequence[Place], so_far: Binding
    ) -> Iterator[Binding]:
        if not terms:
            yield so_far
            return
        for binding in self.bindings(terms[0], places[0], so_far):
            yield from self._in_order(terms[1:], places[1:], binding)

    def _in_any_order(self, term: Term, place: Place, so_far: Binding) -> Iterator[Binding]:
        """A sum or a product, however it is bracketed."""

        def assigned(terms: list[Term], free: list[Place], before: Binding) -> Iterator[Binding]:
            if not terms:
                yield before
            for chosen in dict.fromkeys(free):
                rest = free.copy()
                rest.remove(chosen)
                for binding in self.bindings(terms[0], chosen, before):
                    yield from assigned(terms[1:], rest, binding)

        # A leaf fits anything, so it takes what the others leave.
        terms = sorted(_flattened(term), key=lambda part: not part.operands)
        splits = list(self._splits(place, term.kind, len(terms)))
        if not splits:
            self._differs(term, place, so_far)
        for places, ops in splits:
            yield from assigned(terms, places, so_far.covering(term, *ops))
        # A product with 1 has left the graph.
        if term.kind == "mul" and (scale := next((t for t in terms if t.kind == "number"), None)):
            terms.remove(scale)
            rest = Term("mul", tuple(terms)) if len(terms) > 1 else terms[0]
            if rest.operands and so_far.leaves.get(scale.leaf, 1) == 1:
                for binding in self._bound(scale, 1.0, so_far._replace(is_a_guess=True)):
                    yield from self.bindings(rest, place, binding)

    def _splits(
        self, place: Place, kind: str, count: int
    ) -> Iterator[tuple[list[Place], list[Operation]]]:
        """Each way to see a value as the sum or product of `count` others, with the ops between."""
        op = self._op_at(place)
        if count == 1:
            yield [place], []
        elif sides := _operands_as(kind, op, place):
            for first in range(count - 1, 0, -1):
                for left, left_ops in self._splits(sides[0], kind, first):
                    for right, right_ops in self._splits(sides[1], kind, count - first):
                        yield left + right, [op, *left_ops, *right_ops]

    def _activation(self, term: Term, place: Place, so_far: Binding) -> Iterator[Binding]:
        result = self._op_at(place).results[0] if isinstance(place, SSAValue) else None
        sources, found = list[SSAValue]([result] if result else []), False
        for source in sources:
            chain = Chain(source)
            if result and result in chain.values[1:] and chain.identify([result]) == term.kind:
                covered, found = so_far.covering(term, *chain.ops_behind([result])), True
                yield from self.bindings(term.operands[0], source, covered)
            if step := producer(source, (core.Elementwise, core.Binary, core.Cast)):
                new = (v for v in step.operands if constant_of(v) is None and v not in sources)
                sources += dict.fromkeys(new) if len(sources) < _MOST_SOURCES else ()
        if not found:
            self._differs(term, place, so_far)

    def _leaf(self, term: Term, place: Place, so_far: Binding) -> Iterator[Binding]:
        if not isinstance(place, SSAValue):
            return
        number, name = constant_of(place), term.leaf
        value = unwidened(place) if number is None else number
        if term.kind == "constant":
            # torch rounds some numbers to fp32 as it traces them.
            if number is not None and number in (term.leaf, float(np.float32(term.leaf))):
                yield so_far
            else:
                self._differs(term, place, so_far)
        elif term.is_scalar != (number is not None):
            found = "a tensor" if number is None else f"the number {number:g}"
            self._fails(so_far, f"{name} is {found} here, and a {term.kind} in the formula")
        else:
            yield from self._bound(term, value, so_far)

    def _bound(self, leaf: Term, value: SSAValue | float, so_far: Binding) -> Iterator[Binding]:
        name = leaf.leaf
        if (earlier := so_far.leaves.get(name, value)) == value:
            yield so_far._replace(leaves={**so_far.leaves, name: value})
        elif leaf.is_scalar:
            self._fails(so_far, f"{name} is {earlier:g} in one place, and {value:g} in another")
        else:
            self._fails(so_far, f"it has two tensors where the formula has {name} twice")

    def _op_at(self, place: Place) -> Operation:
        """Before any widening, and any rounding to the result's type."""
        if isinstance(place, _Product):
            return place.matmul
        while op := producer(place, core.Cast):
            source, dtype = type_of(op.input).dtype, op.type.dtype
            if not widens(source, dtype) and (source, dtype) != ("fp32", self.result_dtype):
                break
            place = op.input
        return cast(Operation, place.owner)

    def _differs(self, term: Term, place: Place, so_far: Binding) -> None:
        wanted = f"the number {term.leaf:g}" if term.kind == "constant" else f"`{term.kind}`"
        if term.kind in ("add", "mul") and (count := len(_flattened(term))) > 2:
            wanted += f" of {count} values"
        self._fails(
            so_far, f"it has {_describe(self._op_at(place))} where the formula has {wanted}"
        )

    def _fails(self, so_far: Binding, why: str) -> None:
        def progress(binding: Binding) -> tuple[int, int]:
            return len(binding.terms), len(binding.leaves)

        if not so_far.is_a_guess and progress(so_far) > progress(self.closest):
            self.closest, self.why_not = so_far, why


def _flattened(term: Term) -> list[Term]:
    parts = (_flattened(part) if part.kind == term.kind else [part] for part in term.operands)
    return [part for several in parts for part in several]


class _Product(NamedTuple):
    """That of a matmul, before its addend, in a shape from before torch flattened its tokens."""

    matmul: core.Matmul
    shape: Shape


Place = SSAValue | _Product


def _operands_as(kind: str, op: Operation, place: Place) -> Sequence[Place] | None:
    """None unless the op at `place` is a step of this kind."""
    if product := place if isinstance(place, _Product) else _product_of(op):
        if (addend := product.matmul.addend) and product is not place:
            return (product, addend) if kind == "add" else None
        return _factors(product) if kind == "matmul" else None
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


def _product_of(op: Operation) -> _Product | None:
    matmul = op.input.owner if isinstance(op, core.Reshape) else op
    if not isinstance(matmul, core.Matmul) or matmul.attrs != core.Scales():
        return None
    shape = type_of(op.results[0]).shape
    fits_any_tokens = not matmul.addend or type_of(matmul.addend).rank <= 1
    is_regrouped = fits_any_tokens and shape[-1:] == matmul.type.shape[-1:]
    return _Product(matmul, shape) if op is matmul or is_regrouped else None


def _factors(product: _Product) -> tuple[Place, Place] | None:
    matmul, shape = product
    if shape == matmul.type.shape:
        return matmul.lhs, matmul.rhs
    *batch, k, n = type_of(matmul.rhs).shape
    lhs = _shaped(matmul.lhs, (*shape[:-1], k))
    rhs = _shaped(matmul.rhs, (*shape[:-2], k, n)) if batch else matmul.rhs
    return (lhs, rhs) if lhs and rhs else None


def _shaped(value: SSAValue, shape: Shape) -> Place | None:
    """The same elements, from before they were reshaped."""
    while type_of(value).shape != shape and (reshape := producer(value, core.Reshape)):
        value = reshape.input
    if type_of(value).shape == shape:
        return value
    inner = _product_of(cast(Operation, value.owner))
    is_plain = inner and not inner.matmul.addend and inner.shape[-1:] == shape[-1:]
    return _Product(inner.matmul, shape) if inner and is_plain else None


def _describe(op: Operation) -> str:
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
        case core.Transpose() if op.attrs.axes != (1, 0):
            return "a transpose of other axes"
        case core.Matmul() if op.addend or op.attrs != core.Scales():
            return "`matmul` with a bias or a scale"
    return f"`{op.name.removeprefix('core.')}`"
