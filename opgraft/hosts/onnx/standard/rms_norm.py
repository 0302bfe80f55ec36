"""Writes a norm as RMSNormalization."""

from __future__ import annotations

import onnx_ir as ir

from opgraft.hosts.onnx.grafter import Grafter, as_dtype, holding_all, operand_as
from opgraft.ir.fused.rms_norm import RmsNorm
from opgraft.ir.types import type_of


def obstacle(op: RmsNorm) -> str | None:
    if op.attrs.epsilon is None:
        return "RMSNormalization needs a constant epsilon"
    if op.attrs.round_root != "fp32":
        return f"it rounds its root to {op.attrs.round_root}, and RMSNormalization does not"
    if not isinstance(type_of(op.operands[0]).shape[-1], int):
        return "the row width is not known in advance"
    return None


def nodes_for(grafter: Grafter, op: RmsNorm) -> list[ir.Value]:
    """The standard op rounds to its one type before the scale multiplies."""
    attrs, named, writer = op.attrs, op.named_operands, grafter.writer
    x, x_dtype, sums = grafter.value(named["x"]), type_of(named["x"]).dtype, []
    width = int(type_of(named["x"]).shape[-1])
    if attrs.residual:
        wide = holding_all(x_dtype, type_of(named["residual"]).dtype, attrs.residual)
        summands = (operand_as(grafter, named[name], wide) for name in ("x", "residual"))
        total = writer.node("Add", *summands)
        x, x_dtype = as_dtype(writer, total, wide, attrs.residual), attrs.residual
        sums.append(x)

    def normed(scale: ir.Value | None, dtype: str) -> ir.Value:
        scale = scale or writer.node("Expand", writer.number(1, dtype), writer.integers([width]))
        source = as_dtype(writer, x, x_dtype, dtype)
        return writer.node("RMSNormalization", source, scale, axis=-1, epsilon=attrs.epsilon)

    if not attrs.weight:
        dtype = holding_all(x_dtype, attrs.dtype)
        return [as_dtype(writer, normed(None, dtype), dtype, attrs.dtype), *sums]
    scale, scale_dtype = grafter.value(named["weight"]), type_of(named["weight"]).dtype
    scale = writer.reshape(scale, type_of(named["weight"]).shape, (width,))
    if attrs.one_plus_weight:
        wide = holding_all(scale_dtype, attrs.one_plus_weight)
        widened = as_dtype(writer, scale, scale_dtype, wide)
        scale_dtype = attrs.one_plus_weight
        one_plus = writer.node("Add", widened, writer.number(1, wide))
        scale = as_dtype(writer, one_plus, wide, scale_dtype)
    dtype = holding_all(x_dtype, scale_dtype, attrs.round_normed, attrs.dtype)
    scale = as_dtype(writer, scale, scale_dtype, dtype)
    if dtype == attrs.round_normed:
        return [as_dtype(writer, normed(scale, dtype), dtype, attrs.dtype), *sums]
    inner = holding_all(x_dtype, attrs.round_normed)
    rounded = as_dtype(writer, normed(None, inner), inner, attrs.round_normed)
    product = writer.node("Mul", as_dtype(writer, rounded, attrs.round_normed, dtype), scale)
    return [as_dtype(writer, product, dtype, attrs.dtype), *sums]
