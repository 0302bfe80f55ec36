from __future__ import annotations

import math
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from opgraft.common.rounding import ceil_div
from opgraft.functional.call import dtype_of
from opgraft.hosts.fx.types import dtype_name
from opgraft.ir.quantisation import Read, in_rows, name_of
from opgraft.ir.weights import DENSE, Format, Quantised

_CODES = ("int8", "uint8", "int32", "e4m3", "e5m2")


class QuantisedWeight(NamedTuple):
    """`(codes - zero) * scale`, with a row of `codes` for each output channel."""

    codes: Tensor
    scale: Tensor
    """[blocks of outputs, blocks of inputs], or one value."""
    zero: Tensor | float = 0
    """A tensor has the shape of `scale`."""
    bits: int | None = None
    """If an element of `codes` holds several, which are unsigned and come lowest bits first."""
    block: tuple[int, int] | None = None
    """The outputs and inputs that share a scale. Needed unless those are powers of two, or all."""
    table: Tensor | None = None
    """The value of each code, as for NF4."""


def weight_of(
    name: str, weight: Tensor | QuantisedWeight, x: Tensor
) -> tuple[Format, dict[str, Tensor]]:
    """Its format, and its tensors under the user's names."""
    if not isinstance(weight, QuantisedWeight):
        return DENSE, {name: weight}
    codes, scale, zero, bits, block, table = weight
    given = {"weight": codes, "scale": scale}
    given |= {} if isinstance(zero, int | float) else {"zero": zero}
    given |= {} if table is None else {"table": table}
    names = {part: f"{name}.{part.replace('weight', 'codes')}" for part in given}
    for part, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise TypeError(f"{names[part]} must be a dense tensor, not {type(tensor).__name__}")
    stored, width = dtype_name(codes.dtype), 8 * codes.itemsize
    if stored not in _CODES:
        raise TypeError(f"{name}.codes is {stored}: use one of {', '.join(_CODES)}")
    if isinstance(zero, float) and not math.isfinite(zero):
        raise ValueError(f"{name}.zero is {zero}")
    if type(bits or width) is not int or (bits or width) not in (
        (8,) if codes.is_floating_point() else (1, 2, 4, 8)
    ):
        raise ValueError(f"{name}.bits is {bits}, and cannot be that for codes in {stored}")
    inputs, each = x.shape[-1] if x.ndim else 0, width // (bits or width)
    if codes.ndim != 2 or not codes.numel() or codes.shape[1] != ceil_div(inputs, each):
        raise ValueError(f"{name}.codes {[*codes.shape]} does not hold rows of {inputs} codes")
    matrix, counts = (len(codes), inputs), (1, 1) if scale.numel() == 1 else tuple(scale.shape)
    if len(counts) != 2 or 0 in counts:
        raise ValueError(f"{name}.scale must have two axes or one value")
    if block is None:
        block = matrix[0] // counts[0] or 1, inputs // counts[1] or 1
        if any(n > 1 and side.bit_count() > 1 for n, side in zip(counts, block, strict=True)):
            raise ValueError(f"{name} needs a block: it may be {block}, or the last may be short")
    if not isinstance(block, tuple | list) or [type(n) is int and n > 0 for n in block] != [1, 1]:
        raise ValueError(f"{name}.block must be two positive integers, not {block}")
    has_zeros = isinstance(zero, Tensor)
    if tuple(map(ceil_div, matrix, block)) != counts or (
        has_zeros and given["zero"].shape != scale.shape
    ):
        raise ValueError(
            f"{name}.scale {[*scale.shape]} and its zero must have a value for each block of "
            f"{block} in {matrix}"
        )
    scheme = in_rows(matrix, stored, bits or width, block, None if has_zeros else float(zero))
    if table is not None:
        if codes.is_floating_point() or table.shape != (1 << (bits or width),):
            raise ValueError(f"{name}.table must have one value for each integer code")
        axes = tuple(((size, 0),) for size in matrix)
        values = Read("table", axes, index=scheme.stored_codes, index_digit=(len(table), 1))
        scheme = replace(scheme, codes=values, name=name_of(values, stored))
    return Quantised(scheme, dtype_of("x", x)), {names[part]: given[part] for part in scheme.parts}
