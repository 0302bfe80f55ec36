"""Writes a quantised weight as the types of terms.h and codes.h, for its real strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from opgraft.declarations.linear.cpu import AddCodes, BlockPanels, CpuLinear, DotCodes, Int8Rows
from opgraft.declarations.linear.packing import (
    Block,
    CodeRows,
    code_rows,
    column_block,
    in_bytes,
    lane_pattern,
    row_block,
)
from opgraft.declarations.views import Matrix
from opgraft.ir.digits import Digits, Positions, position
from opgraft.ir.quantisation import (
    Apply,
    Lookup,
    Number,
    Read,
    Stack,
    Term,
    is_table,
    reads_of,
)
from opgraft.ir.weights import Quantised, Weight
from opgraft.kernels.cpu.instance import Argument, Call, Tensor

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_LANE_TYPES = {1: "uint8", 2: "uint16_t", 4: "int32"}
_TABLE = 16


def weights_of(
    weights: Sequence[Weight[Tensor]], kernel: DotCodes | AddCodes
) -> tuple[list[Argument], list[Call]]:
    """What the kernel takes before the activation, and then each weight."""
    writers = [_Writer(weight, kernel.lanes) for weight in weights]
    if isinstance(kernel, AddCodes):
        blocks = [column_block(own.scheme, own.stored, kernel.lanes) for own in writers]
        blocks = [b if b and kernel.panel_channels % b.rows == 0 else None for b in blocks]
        return [], [own.weight(b, axis=0) for own, b in zip(writers, blocks, strict=True)]
    blocks = [row_block(own.scheme, own.stored, kernel.lanes) for own in writers]
    if len({block and block.lanes for block in blocks}) > 1:  # They share one activation.
        blocks = [None] * len(blocks)
    order = Call(_list(blocks[0].lanes if blocks[0] else ()), [])
    return [order], [own.weight(b, axis=1) for own, b in zip(writers, blocks, strict=True)]


def in_rows(
    weights: Sequence[Weight[Tensor]], kernel: CpuLinear, by_outputs: bool
) -> tuple[list[CodeRows], list[Call]]:
    """As a type of code_rows.h each. The lanes of its terms are as the kernel takes them."""
    layouts, calls = [], []
    for own in (_Writer(weight, kernel.lanes) for weight in weights):
        if not (rows := code_rows(own.scheme, own.stored)):
            raise ValueError("its codes do not lie in rows")
        step = 32 // rows.bits if isinstance(kernel, Int8Rows) else rows.run
        first = step * kernel.lanes
        first = math.gcd(first, kernel.block_k) if isinstance(kernel, BlockPanels) else first
        lanes = _Lanes(1, step, np.arange(0, rows.inputs, first))
        lanes = _Lanes(0, 1, np.arange(rows.outputs)) if by_outputs else lanes
        terms = (own.term(term, lanes) for term in (own.scheme.zero, own.scheme.scale))
        calls.append(
            Call(f"code_rows<{_list(rows)}>", [own.parts["weight"], own.parts["scale"], *terms])
        )
        layouts.append(rows)
    return layouts, calls


class _Lanes(NamedTuple):
    axis: int
    step: int
    firsts: Positions
    """Where along the axis a vector may begin."""


class _Writer:
    def __init__(self, weight: Weight[Tensor], lanes: int) -> None:
        assert isinstance(weight.format, Quantised)
        given = dict(zip(weight.format.parts, weight.parts, strict=True))
        views = {name: cast(Matrix, part.view) for name, part in given.items()}
        self.scheme, self.stored = in_bytes(weight.format.scheme, views)
        self.parts = {name: part._replace(view=self.stored[name]) for name, part in given.items()}
        self.lanes = lanes

    def weight(self, block: Block | None, axis: int) -> Call:
        scheme, size = self.scheme, self.scheme.matrix[axis]
        formula = self.term(scheme.formula, _Lanes(axis, 1, np.arange(0, size, self.lanes)))
        if not block:
            return Call("quantised<Absent>", [formula, self.parts["weight"], *[None] * 4])
        step = block.run if axis else block.lanes[1]
        firsts = np.arange(size)
        lanes = _Lanes(axis, step, firsts[firsts % (step * self.lanes) < (1 if axis else step)])
        values, zero = self._values()
        zero_term, offset = (
            None if t == Number(0) else self.term(t, lanes) for t in (zero, scheme.offset)
        )
        terms = [values, zero_term, self.term(scheme.scale, lanes), offset]
        return Call(
            f"quantised<{self._block(block, axis)}>", [formula, self.parts["weight"], *terms]
        )

    def _values(self) -> tuple[Call | None, Term]:
        """The table that codes are looked up in, if any, and the zero point that is left."""
        codes, read, zero = self.scheme.codes, self.scheme.stored_codes, self.scheme.zero
        count = 1 << read.bits
        picks = [(code + read.add) % count for code in range(_TABLE)]
        if is_table(codes) and isinstance(codes, Read):
            row = replace(codes, axes=((), ((count, codes.index_digit[1]),)), index=None)
            entries = self.term(row, _Lanes(1, 1, np.arange(0)))
            return Call(f"stored_table<{count}, {read.add}>", [entries]), zero
        # Only with a lane for each entry is a lookup as quick as a conversion.
        if not isinstance(codes, Lookup) and not (0 < read.bits <= 4 and self.lanes == _TABLE):
            return None, zero
        values = [
            codes.values[pick] if isinstance(codes, Lookup) else float(pick) for pick in picks
        ]
        if isinstance(zero, Number):
            values, zero = [value - zero.value for value in values], Number(0)
        return Call("table", values), zero

    def _block(self, block: Block, axis: int) -> str:
        layout, read = block.layout, self.scheme.stored_codes
        lane = _LANE_TYPES[block.lane_bytes] if read.bits else self.stored[read.part].dtype
        ahead = position(layout.rows, 1) if axis else position(layout.cols, block.run)
        if not axis and ahead == block.run * block.rows * layout.bits:
            ahead = 0
        covered = self.scheme.matrix_of(read)[0]
        sizes = block.rows, block.cols, block.run, block.lanes[1], ahead // 8, covered
        place, vectors = (
            _place(layout.start, (layout.rows, layout.cols)),
            itertools.chain(*block.vectors),
        )
        return f"Block<{lane}, {place}, {_field(read)}, {_list(vectors)}, {_list(sizes)}>"

    def term(self, term: Term, lanes: _Lanes) -> Call:
        match term:
            case Number():
                return Call("number", [term.value])
            case Read():
                return self._read(term, lanes)
            case Lookup():
                values = [term.values[code % len(term.values)] for code in range(_TABLE)]
                return Call("lookup", [Call("table", values), self._read(term.index, lanes)])
            case Stack():
                pieces = [self._read(own, lanes) for own in (term.first, term.rest)]
                return Call(f"stack<{term.rows}>", pieces)
        assert isinstance(term, Apply)
        function = "power_of_two" if term.function == "exp2" else f"rounded<{term.function}>"
        if term.function in _SIGNS:
            function = f"arithmetic<'{_SIGNS[term.function]}'>"
        return Call(function, [self.term(argument, lanes) for argument in term.arguments])

    def _read(self, read: Read, lanes: _Lanes) -> Call:
        stored, matrix = self.stored[read.part], self.scheme.matrix_of(read)
        steps = np.arange(self.lanes) * lanes.step
        is_fixed = all(not any(s for _, s in own.axes[lanes.axis]) for own in reads_of(read.index))
        pattern = (
            lane_pattern(read, matrix, stored, lanes.axis, lanes.firsts, steps)
            if is_fixed and len(lanes.firsts)
            else None
        )
        offsets, shifts = zip(*pattern, strict=True) if pattern else ((), ())
        half = self._half(read) if offsets == tuple(range(0, 2 * self.lanes, 2)) else -1
        moves = (lanes.step, 0) if lanes.axis == 0 else (0, lanes.step)
        each = f"Lanes<{moves[0]}, {moves[1]}, {_list(offsets)}, {_list(shifts)}, {half}>"
        sizes = _list((*stored.flat_strides, read.repeat, *read.index_digit))
        inner = (self._read(own, lanes) if own else None for own in (read.index, read.shift))
        function = f"read<{_place(read.start, read.axes)}, {sizes}, {_field(read)}, {each}>"
        return Call(function, [self.parts[read.part], *inner])

    def _half(self, read: Read) -> int:
        """Which of two neighbouring floats it always takes, so that both can be loaded. Or -1."""
        stored, strides = self.stored[read.part], [s for axis in read.axes for _, s in axis]
        in_pairs = stored.stride == 1 and read.repeat == 1 and stored.dtype in ("bf16", "fp16")
        are_even = not any(
            n % 2 for n in (*strides, read.index_digit[1], stored.rows * stored.cols)
        )
        return read.start % 2 if in_pairs and are_even else -1


def _list(numbers: Iterable[int]) -> str:
    return f"List<{', '.join(map(str, numbers))}>"


def _place(start: int, axes: Sequence[Digits]) -> str:
    return f"Place<{start}, {', '.join(_list(itertools.chain(*digits)) for digits in axes)}>"


def _field(read: Read) -> str:
    return f"Field<{read.bits}, {read.add}, {_list(read.shifts)}>"
