"""Reads a dequantisation in plain ops by running it on terms, in place of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple, overload

import torch
from msgspec.structs import replace
from torch.fx import Node

from opgraft.hosts.fx.call import by_name
from opgraft.hosts.fx.kinds import CASTS, kind_of
from opgraft.hosts.fx.quantised import views
from opgraft.hosts.fx.quantised.bits import Field, Unread
from opgraft.hosts.fx.quantised.nodes import Constants, dtype_of, sizes_of, view_of
from opgraft.hosts.fx.types import dtype_name
from opgraft.ir.quantisation import Apply, Lookup, Number, Read, Term, apply, changed, changed_read
from opgraft.ir.types import FP8_DTYPES, INTEGER_DTYPES, KERNEL_DTYPES

aten = torch.ops.aten

_LONGEST_TABLE, _MOST_PIECES, _DEEPEST = 16, 32, 64
_WIDEST_FIELD = 16
_ARITHMETIC: dict[object, Any] = {
    aten.add: "add",
    aten.sub: "sub",
    aten.mul: "mul",
    aten.div: "div",
}
_LEFT = (aten.bitwise_left_shift, aten.__lshift__)
_RIGHT = (aten.bitwise_right_shift, aten.__rshift__)
_AND = (aten.bitwise_and, aten.__and__)
_XOR = (aten.bitwise_xor, aten.__xor__)
_BITWISE = (*_LEFT, *_RIGHT, *_AND, *_XOR, aten.remainder, aten.floor_divide)


class Packed(NamedTuple):
    """Integers that are still bits of stored elements: a field for each `position % repeat`."""

    read: Read
    fields: tuple[Field, ...]

    def each(self, change: Callable[[Field], Field]) -> Packed:
        return Packed(self.read, tuple(map(change, self.fields)))


Value = Term | Packed


class Interpreter:
    """For a weight of so many `elements`. Anything smaller that it cannot follow is a part."""

    def __init__(self, elements: int, hidden: Container[Node]) -> None:
        self._elements, self._hidden, self._depth = elements, hidden, 0
        self._values: dict[Node, Value] = {}
        self._known = Constants().of
        self.parts: dict[str, Node] = {}
        self.causes: dict[str, str] = {}
        """For each part that the graph computes, why it was not followed further."""

    def term(self, node: Any, shape: Sequence[int]) -> Term:
        """Its numbers, broadcast to `shape`."""
        if not isinstance(node, Node):
            if not isinstance(node, int | float) or not math.isfinite(node):
                raise Unread("one of its numbers is dynamic or not finite")
            return Number(float(node))
        return changed(self._numbers(self.value(node), node), partial(views.broadcast, shape=shape))

    def value(self, node: Node) -> Value:
        if node not in self._values:
            self._depth += 1
            try:
                self._values[node] = self._computed(node)
            except Unread as cause:
                if math.prod(sizes_of(node)) >= self._elements:
                    raise
                self._values[node], self.causes[node.name] = self._part(node), str(cause)
            finally:
                self._depth -= 1
        return self._values[node]

    def take_for(self, node: Node, other: Node) -> None:
        """From now on `node` has the value of `other`."""
        self._values[node] = self.value(other)

    def _part(self, node: Node) -> Value:
        read, name = views.whole(node.name, sizes_of(node)), dtype_name(dtype_of(node))
        if name not in (*KERNEL_DTYPES, *FP8_DTYPES, *INTEGER_DTYPES):
            raise Unread(f"a part of it is {name}")
        self.parts[node.name] = node
        return Packed(read, (Field.whole(dtype_of(node)),)) if name in INTEGER_DTYPES else read

    def _numbers(self, value: Value, node: Node) -> Term:
        if not isinstance(value, Packed):
            return value
        read, fields = value.each(lambda field: field.wrapped(dtype_of(node)))
        stored = dtype_of(self.parts[read.part])
        if set(fields) == {Field.whole(stored)} and not read.shift:
            return read
        (kind, *others) = {field._replace(shift=0) for field in fields}
        if others or stored == torch.int64:
            raise Unread("its codes differ in their width, or lie in 64-bit words")
        if kind.bits > _WIDEST_FIELD:  # Its sign would cancel in fp32.
            turn = kind.add - (1 << 31)
            if (kind.bits, kind.up) != (32, 0) or read.shift or abs(turn) >> _WIDEST_FIELD:
                raise Unread(f"it takes a field of {kind.bits} bits from its words")
            return apply("add", read, Number(float(turn + kind.plus + (1 << 31))))
        shifts = tuple(field.shift for field in fields) * (read.repeat // len(fields))
        read = replace(read, bits=kind.bits, shifts=shifts, add=kind.add)
        return apply("add", apply("mul", read, Number(2.0**kind.up)), Number(float(kind.plus)))

    def _computed(self, node: Node) -> Value:
        kind, shape = kind_of(node), sizes_of(node)
        if node.op != "call_function":
            return self._part(node)
        if node in self._hidden or self._depth > _DEEPEST:
            raise Unread("it is dequantised too far from its product")
        if (known := self._known(node)) is not None and (known == known.flatten()[0]).all():
            return self.term(known.flatten()[0].item(), shape)
        if node.target is aten.view.dtype:
            return self._reinterpreted(node)
        if view := view_of(node):
            return _changed(self.value(view.source), view.change)
        if kind is aten.copy:
            return _changed(self._cast(node, node.args[1]), partial(views.broadcast, shape=shape))
        if kind in CASTS:
            return self._cast(node, node.args[0])
        if kind in (aten.cat, aten.slice_scatter, aten.select_scatter):
            return self._concatenated(node) if kind is aten.cat else self._filled(node)
        if kind in (aten.index, aten.embedding):
            return self._indexed(node)
        if dtype_name(dtype_of(node)) in INTEGER_DTYPES:
            return self._integers(node)
        return self._floats(node)

    def _reinterpreted(self, node: Node) -> Value:
        source = node.all_input_nodes[0]
        old, new = dtype_of(source), dtype_of(node)
        value = self.value(source) if dtype_name(new) in INTEGER_DTYPES else None
        if isinstance(value, Packed) and old.itemsize == new.itemsize:
            return value
        return self._part(node)

    def _cast(self, node: Node, source: Any) -> Value:
        value, old, new = self.value(source), dtype_of(source), dtype_of(node)
        name = dtype_name(new)
        if source.meta["val"].device != node.meta["val"].device:
            raise Unread("it is copied from another device in each call")
        if old == new:
            return value
        if name in INTEGER_DTYPES and isinstance(value, Packed):
            return value.each(lambda f: f.wrapped(old)) if new.itemsize > old.itemsize else value
        if name in INTEGER_DTYPES and not old.is_floating_point:
            return self._within(self._numbers(value, source), new)
        if name not in KERNEL_DTYPES:
            raise Unread(f"it is rounded to {name} in the graph")
        term = self._numbers(value, source)
        if name == "fp32" or dtype_name(old) not in KERNEL_DTYPES:
            return term
        return Apply("bf16" if name == "bf16" else "fp16", (term,))

    def _floats(self, node: Node) -> Term:
        kind, shape = kind_of(node), sizes_of(node)
        is_plain = len(node.args) <= 2 and all(n in (1, None) for n in node.kwargs.values())
        known = (*_ARITHMETIC, aten.neg, aten.reciprocal, aten.exp2, aten.pow, aten.ldexp)
        if kind not in known or not is_plain or dtype_name(dtype_of(node)) not in KERNEL_DTYPES:
            raise unknown_op(node)
        first, *rest = (self.term(argument, shape) for argument in node.args)
        if kind in _ARITHMETIC:
            return apply(_ARITHMETIC[kind], first, *rest)
        if kind in (aten.neg, aten.reciprocal):
            return (
                apply("mul", first, Number(-1))
                if kind is aten.neg
                else apply("div", Number(1), first)
            )
        if kind is aten.pow and first != Number(2):
            raise unknown_op(node)
        power = Apply("exp2", (*rest,) or (first,))
        return apply("mul", first, power) if kind is aten.ldexp else power

    def _integers(self, node: Node) -> Value:
        kind, shape, dtype = kind_of(node), sizes_of(node), dtype_of(node)
        if kind is aten.where:
            return self._signed(node)
        if kind is aten.div and node.kwargs.get("rounding_mode") == "floor":
            kind = aten.floor_divide
        elif kind not in (*_BITWISE, aten.add, aten.sub, aten.mul) or node.kwargs or node.args[2:]:
            raise unknown_op(node)
        lhs, rhs = list[Any](node.args)
        is_constant = not isinstance(lhs, Node) or self._known(lhs) is not None
        if is_constant and kind in (*_AND, *_XOR, aten.add, aten.mul):
            lhs, rhs = rhs, lhs
        value = self.value(lhs) if isinstance(lhs, Node) else None
        numbers = torch.tensor(rhs) if isinstance(rhs, int) else self._known(rhs)
        if isinstance(value, Packed) and kind is not aten.mul:
            value = _changed(value, partial(views.broadcast, shape=shape))
            if dtype_of(lhs) != dtype:
                value = value.each(lambda field: field.wrapped(dtype_of(lhs)))
            if numbers is not None and (kind in _BITWISE or numbers.numel() == 1):
                return self._with_constants(value, partial(_bitwise, kind, dtype), numbers, shape)
            whole = Field.whole(dtype_of(self.parts[value.read.part]))
            is_whole = kind in _RIGHT and all(own.wrapped(dtype) == whole for own in value.fields)
            shift = self.term(rhs, shape) if is_whole else None
            if isinstance(shift, Read) and not value.read.shift:
                fields = (Field.whole(torch.int32),) * len(value.fields)
                return Packed(replace(value.read, shift=shift), fields)
        if kind not in _ARITHMETIC:
            raise unknown_op(node)
        return self._within(
            apply(_ARITHMETIC[kind], self.term(lhs, shape), self.term(rhs, shape)), dtype
        )

    def _with_constants(
        self,
        value: Packed,
        step: Callable[[int, Field], Field],
        numbers: torch.Tensor,
        shape: Sequence[int],
    ) -> Value:
        """They may differ along one short axis, as the shifts that spread a word do."""
        numbers = numbers.reshape((1,) * (len(shape) - numbers.ndim) + numbers.shape)
        axes = [a for a in range(len(shape)) if (numbers != numbers.narrow(a, 0, 1)).any()]
        if not axes:
            return value.each(partial(step, int(numbers.flatten()[0])))
        if len(axes) > 1 or shape[axes[0]] > _MOST_PIECES:
            raise Unread("its shifts or masks differ along a long axis")
        pieces = [
            _changed(value, partial(views.taken, axis=axes[0], indices=[at])).each(
                partial(step, int(row.flatten()[0]))
            )
            for at, row in enumerate(numbers.unbind(axes[0]))
        ]
        return _joined(pieces, views.Joiner(axes[0], 1, False))

    def _signed(self, node: Node) -> Value:
        test, *sides = list[Any](node.args)
        bounds = {aten.ge: 0, aten.gt: 1, aten.lt: 0, aten.le: 1}
        if kind_of(test) not in bounds or not isinstance(test.args[1], int):
            raise unknown_op(node)
        sides = sides if kind_of(test) in (aten.ge, aten.gt) else sides[::-1]
        given = (test.args[0], *sides)
        tested, above, below = (self.value(own) if isinstance(own, Node) else None for own in given)
        if not (isinstance(tested, Packed) and isinstance(above, Packed) and below == tested):
            raise unknown_op(node)
        by, least = (
            tested.fields[0].plus - above.fields[0].plus,
            test.args[1] + bounds[kind_of(test)],
        )
        is_alike = all(dtype_of(own) == dtype_of(node) for own in given)
        if above != tested.each(lambda field: field.added(-by)) or not is_alike:
            raise unknown_op(node)
        return tested.each(lambda field: field.wrapped(dtype_of(node)).lowered_from(least, by))

    def _within(self, term: Term, dtype: torch.dtype) -> Term:
        """No zero point is near the end of 32 bits."""
        (least, most), info = self._bounds(term), torch.iinfo(dtype)
        fits = info.min <= least and most <= info.max
        if not fits and info.bits < 32:
            raise Unread(f"its codes may wrap around in {dtype_name(dtype)}")
        return term

    def _bounds(self, term: Term) -> tuple[float, float]:
        match term:
            case Number(value):
                return value, value
            case Read(bits=0):
                return Field.whole(dtype_of(self.parts[term.part])).bounds
            case Read():
                return 0, (1 << term.bits) - 1
            case Lookup():
                return min(term.values), max(term.values)
        assert isinstance(term, Apply)
        (a, b), (c, d) = map(self._bounds, term.arguments)
        ends = {"add": (a + c, b + d), "sub": (a - d, b - c), "mul": (a * c, a * d, b * c, b * d)}
        return min(ends[term.function]), max(ends[term.function])

    def _concatenated(self, node: Node) -> Value:
        pieces, axis = by_name(node.target, node.args, node.kwargs).values()
        if len({(sizes_of(piece), dtype_of(piece)) for piece in pieces}) > 1:
            raise Unread("it concatenates pieces of different sizes or types")
        joiner = views.Joiner(axis % len(sizes_of(node)), sizes_of(pieces[0])[axis], False)
        return self._join(pieces, [*map(self.value, pieces)], joiner)

    def _filled(self, node: Node) -> Value:
        """`out[..., 0::2] = low; out[..., 1::2] = high`, until nothing of `out` is left."""
        shape, written, last, axes = sizes_of(node), dict[range, Node](), node, set[int]()
        while kind_of(last) in (aten.slice_scatter, aten.select_scatter):
            base, piece, axis, *cut = by_name(last.target, last.args, last.kwargs).values()
            if not all(isinstance(number, int | None) for number in cut):
                raise Unread("its shape is dynamic")
            axes.add(axis := axis % len(shape))
            at = cut[0] % shape[axis] if len(cut) == 1 else 0
            written.setdefault(
                range(shape[axis])[slice(*cut) if cut[1:] else slice(at, at + 1)], piece
            )
            count, last = len(written), base
            size = shape[axis] // count
            for in_turns in (False, True) if len(axes) == 1 and size * count == shape[axis] else ():
                cuts = [
                    range(at, shape[axis], count) if in_turns else range(at * size, (at + 1) * size)
                    for at in range(count)
                ]
                if set(cuts) == set(written):
                    pieces, new = (
                        [written[c] for c in cuts],
                        (*shape[:axis], size, *shape[axis + 1 :]),
                    )
                    values = [
                        _changed(
                            self._cast(node, p), partial(views.reshaped, old=sizes_of(p), new=new)
                        )
                        for p in pieces
                    ]
                    return self._join([node] * count, values, views.Joiner(axis, size, in_turns))
        raise Unread("its slices are assigned in an irregular order")

    def _join(self, nodes: Sequence[Node], values: Sequence[Value], joiner: views.Joiner) -> Value:
        if not all(isinstance(value, Packed) for value in values):
            values = [*map(self._numbers, values, nodes)]
        return _joined(values, joiner)

    def _indexed(self, node: Node) -> Value:
        source, given = list[Any](node.args[:2])
        indices = given if kind_of(node) is aten.index else [given]
        (axis, index), *others = ((axis, own) for axis, own in enumerate(indices) if own)
        if others or dtype_of(index) not in (torch.int32, torch.int64):
            raise unknown_op(node)
        old, shape, own = sizes_of(source), sizes_of(node), sizes_of(index)
        if (known := self._known(index)) is not None:
            if not (-old[axis] <= known.min() and known.max() < old[axis]):
                raise Unread("one of its indices is out of range")
            listed = (known.flatten() % old[axis]).tolist()
            flat = (*old[:axis], len(listed), *old[axis + 1 :])
            return _changed(
                self.value(source),
                lambda read: views.reshaped(views.taken(read, axis, listed), flat, shape),
            )
        if not isinstance(picks := self.term(index, own), Read) or picks.index:
            raise Unread("one of its indices is more than a field of bits")
        padded = (*own, *(1,) * (len(old) - axis - 1))
        picks = changed_read(
            picks, lambda r: views.broadcast(views.reshaped(r, own, padded), shape)
        )
        table, count = self._known(source), 1 << picks.bits
        if (
            table is not None
            and table.numel() == old[axis]
            and 1 < count <= min(old[axis], _LONGEST_TABLE)
        ):
            values = tuple(table.flatten()[:count].float().tolist())
            if all(map(math.isfinite, values)):
                return Lookup(values, picks)
        value = self.value(source)
        if any(isinstance(term, Lookup) for term in _subterms(value)):
            raise Unread("it indexes a tensor that is itself indexed")
        return _changed(value, partial(views.gathered, axis=axis, size=old[axis], index=picks))


def unknown_op(node: Node) -> Unread:
    return Unread(f"it goes through {getattr(kind_of(node), '__name__', 'an unknown op')}")


def _subterms(value: Value) -> list[Value]:
    inner = value.arguments if isinstance(value, Apply) else ()
    return [value, *(own for term in inner for own in _subterms(term))]


@overload
def _changed(value: Packed, change: Callable[[Read], Read]) -> Packed: ...
@overload
def _changed(value: Value, change: Callable[[Read], Read]) -> Value: ...
def _changed(value: Value, change: Callable[[Read], Read]) -> Value:
    if isinstance(value, Packed):
        return Packed(changed_read(value.read, change), value.fields)
    return changed(value, change)


def _joined(values: Sequence[Any], joiner: views.Joiner) -> Value:
    if isinstance(values[0], Packed):
        return Packed(*joiner.reads([v.read for v in values], [v.fields for v in values]))
    return joiner.terms(values)


def _bitwise(kind: Any, dtype: torch.dtype, number: int, field: Field) -> Field:
    width = torch.iinfo(dtype).bits
    if kind in (aten.add, aten.sub):
        return field.added(number if kind is aten.add else -number)
    if kind in (aten.remainder, aten.floor_divide):
        if number <= 0 or number.bit_count() > 1:
            raise Unread(f"its codes are packed in base {number}")
        kind, number = (
            (_AND[0], number - 1)
            if kind is aten.remainder
            else (_RIGHT[0], number.bit_length() - 1)
        )
    if kind in _AND:
        return field.masked(number % (1 << width))
    if kind in _XOR:
        return field.flipped(number)
    if not 0 <= number < width:
        raise Unread(f"it shifts {dtype_name(dtype)} by {number}")
    return (
        field.shifted_left(number) if kind in _LEFT else field.wrapped(dtype).shifted_right(number)
    )
