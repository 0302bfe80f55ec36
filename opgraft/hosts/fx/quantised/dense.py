"""A scheme's matrix, computed element by element in torch. It is what a scheme means."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir.digits import position, varies
from opgraft.ir.quantisation import Apply, Lookup, Number, Read, Scheme, Stack, Term

_AT_ONCE = 1 << 22
"""Elements. Each takes several 64-bit indices on the way."""


def dequantize(scheme: Scheme, parts: Sequence[Tensor], call: Callable[..., Any]) -> Tensor:
    """In fp32. Its casts go through `call`, which may widen them."""
    flat = {name: part.reshape(-1) for name, part in zip(scheme.parts, parts, strict=True)}
    rows, cols = (torch.arange(size, device=parts[0].device) for size in scheme.matrix)

    def cast(values: Tensor, dtype: str = "fp32") -> Any:
        return call(torch.ops.prims.convert_element_type.default, values, TORCH_DTYPES[dtype])

    def element(read: Read, row: Tensor) -> Tensor:
        place, inside = rows.new_full((1, 1), read.start), None
        for digits, index in zip(read.axes, (row[:, None], cols[None]), strict=True):
            place = place + position(digits, index) if varies(digits) else place
        if read.index:
            (size, stride), picks = read.index_digit, element(read.index, row).long()
            place, inside = place + picks % size * stride, (picks >= -size) & (picks < size)
        part = flat[read.part]
        is_fp8 = part.is_floating_point() and part.itemsize == 1  # Not every device indexes it.
        stored = (part.view(torch.uint8) if is_fp8 else part)[place // read.repeat].view(part.dtype)
        if read.bits:
            stored = (
                stored.long() >> element(read.shift, row).clamp(max=31) if read.shift else stored
            )
            stored = stored.long() >> rows.new_tensor(read.shifts)[place % read.repeat]
            stored = (stored + read.add) % (1 << read.bits)
        return stored if inside is None else torch.where(inside, cast(stored), torch.nan)

    def value(term: Term, row: Tensor) -> Any:
        match term:
            case Number():
                return cast(rows.new_full((), term.value, dtype=torch.float64))
            case Read():
                return cast(element(term, row))
            case Lookup():
                return cast(
                    rows.new_tensor(term.values, dtype=torch.float32)[
                        element(term.index, row).long()
                    ]
                )
            case Stack():
                first = value(term.first, row.clamp(max=term.rows - 1))
                rest = value(term.rest, (row - term.rows).clamp(min=0))
                return torch.where(row[:, None] < term.rows, first, rest)
            case Apply(function="bf16" | "fp16" as dtype):
                return cast(cast(value(term.arguments[0], row), dtype))
        function = _FUNCTIONS[term.function]
        return function(*(value(argument, row) for argument in term.arguments))

    pieces = rows.split(max(_AT_ONCE // len(cols), 1))
    return torch.cat([value(scheme.formula, row).expand(len(row), len(cols)) for row in pieces])


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "exp2": torch.exp2,
}
