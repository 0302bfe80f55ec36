"""Ops on packed weights in float64, for which they have no kernel.

These share nothing with the importer's account of the layouts, or a mistake there would not show.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opgraft.hosts.fx import internals

Arguments = Mapping[str, Any]
_ROWS_AT_ONCE, _NESTED_BLOCK = 4096, 256


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight is widened a piece at a time."""
    pieces = [x.double() @ rows.double().T for rows in weight.split(_ROWS_AT_ONCE)]
    return torch.cat(pieces, -1) + (0 if bias is None else bias.double())


def _int4(op: Any, named: Arguments) -> Tensor:
    """With scales of 1 and the rows of an identity, the op itself gives its codes, less 8."""
    x, codes, group, pairs = named.values()
    plain = torch.zeros_like(pairs, dtype=torch.float32 if x.is_cpu else torch.bfloat16)
    plain[..., 0] = 1
    inputs = x.shape[-1]
    total: Tensor = x.new_zeros((len(x), pairs.shape[1]), dtype=torch.float64)
    for index, (scale, offset) in enumerate(own.T for own in pairs.double()):
        rows = plain.new_zeros((group, inputs))
        rows.diagonal(index * group).fill_(1)
        weight = op(rows, codes, group, plain).double() * scale + offset
        total += x[:, index * group : (index + 1) * group].double() @ weight
    return total


def _int8(op: Any, named: Arguments) -> Tensor:
    return _product(named["self"], named["mat2"]).mul(named["scales"].double())


def _scaled(op: Any, named: Arguments) -> Tensor | None:
    scales = [own for name in ("scale_a", "scale_b") for own in internals.tree_leaves(named[name])]
    x, weight = named["self"], named["mat2"]
    shapes = ((len(x), 1), (1, weight.shape[1]))
    is_plain = len(scales) == 2 and (named["out_dtype"] or x.dtype).itemsize > 1
    if not is_plain or any(
        s.numel() != 1 and s.shape != own for s, own in zip(scales, shapes, strict=True)
    ):
        return None
    sums: Tensor = _product(x, weight.T) * scales[0].double() * scales[1].double()
    return sums if named["bias"] is None else sums.add(named["bias"].double())


def _table(name: str, like: Tensor) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type(name, device=like.device)  # type: ignore[no-any-return]


def _blocks(codes: Tensor, table: Tensor, scales: Tensor, named: Arguments) -> Tensor:
    """`codes` and `scales` are flat."""
    outputs, inputs = named["shapeB"]
    each = scales.double().repeat_interleave(named["blocksize"])[: outputs * inputs]
    return (table.double()[codes[: outputs * inputs].int()] * each).view(outputs, inputs)


def _high_first(packed: Tensor) -> Tensor:
    flat = packed.reshape(-1).view(torch.uint8)
    return torch.stack([flat >> 4, flat & 15], -1).flatten()


def _bitsandbytes_gemm(op: Any, named: Arguments) -> Tensor:
    scales = named["absmax"].double()
    if (inner := named["absmax_8bit"]) is not None:
        outer = scales.repeat_interleave(_NESTED_BLOCK)[: len(inner)]
        scales = (
            named["absmax_code"].double()[inner.int()] * outer + named["absmax_offset"].double()
        )
    weight = _blocks(_high_first(named["B"]), _table(named["quant_type"], scales), scales, named)
    return _product(named["A"], weight, named["bias"])


def _bitsandbytes_gemv(op: Any, named: Arguments) -> Tensor:
    packed, scales = named["B"], named["absmax"]
    codes = _high_first(packed)
    if scales.is_cpu and scales.ndim == 2:  # [panel, pair of inputs, 16 outputs, input]
        panels = packed.reshape(-1, named["shapeB"][1] // 2, 16, 2)
        codes, scales = torch.cat([panels & 15, panels >> 4], 2).transpose(1, 2).flatten(), scales.T
    return _product(named["A"], _blocks(codes, named["code"], scales.flatten(), named))


IN_FLOAT64: dict[str, Callable[[Any, Arguments], Tensor | None]] = {
    "aten::_weight_int4pack_mm": _int4,
    "aten::_weight_int4pack_mm_for_cpu": _int4,
    "aten::_weight_int8pack_mm": _int8,
    "aten::_scaled_mm": _scaled,
    "aten::_scaled_mm_v2": _scaled,
    "bitsandbytes::gemm_4bit": _bitsandbytes_gemm,
    "bitsandbytes::gemv_4bit": _bitsandbytes_gemv,
}
"""Each gives None for a form that it does not know."""
