"""Follows the axes of a tensor through reshapes, transposes and broadcasts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.types import Dim, Shape, type_of
from opgraft.passes.values import producer

_PRODUCT = re.compile(r"\w+(\*\w+)*")


class Part(NamedTuple):
    """A factor of an axis of a view. Sizes of 1 have none."""

    axis: int | None
    """That of the source. None repeats it."""
    size: Dim


Layout = list[list[Part]]
"""For each axis of a view, its parts from the outermost on."""


def parts_of(axes: Iterable[int], source: Shape) -> list[Part]:
    return [Part(axis, source[axis]) for axis in axes if source[axis] != 1]


def layout_of(axes: Iterable[int], source: Shape) -> Layout:
    """That of a view which has these axes of the source, in this order."""
    return [parts_of([axis], source) for axis in axes]


def source_of(view: SSAValue) -> tuple[SSAValue, Layout | None]:
    """There is no layout if a reshape cuts through an axis of the source."""
    op = producer(view, (core.Reshape, core.Transpose, core.Broadcast))
    shape = type_of(view).shape
    if not op:
        return view, layout_of(range(len(shape)), shape)
    source, layout = source_of(op.operands[0])
    if layout is None:
        return source, None
    if isinstance(op, core.Transpose):
        return source, [layout[axis] for axis in op.attrs.axes]
    if isinstance(op, core.Reshape):
        return source, _regrouped([part for parts in layout for part in parts], shape)
    pairs = zip([[]] * (len(shape) - len(layout)) + layout, shape, strict=True)
    return source, [parts or [Part(None, size)] * (size != 1) for parts, size in pairs]


def _regrouped(parts: list[Part], shape: Shape) -> Layout | None:
    layout = []
    for size in shape:
        products = [_factors([part.size for part in parts[:n]]) for n in range(len(parts) + 1)]
        if _factors([size]) not in products:
            return None
        count = products.index(_factors([size]))
        layout.append(parts[:count])
        parts = parts[count:]
    return layout


def _factors(dims: Sequence[Dim]) -> tuple[int, list[str]]:
    """Their product, as a number times some names. A host may name a dim `4*batch`."""
    factors = []
    for text in map(str, dims):
        factors += text.split("*") if _PRODUCT.fullmatch(text) else [text]
    numbers = (int(factor) for factor in factors if factor.isdecimal())
    return math.prod(numbers), sorted(factor for factor in factors if not factor.isdecimal())
