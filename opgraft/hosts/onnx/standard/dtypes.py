"""onnxruntime loads the standard ops only with one type for all inputs."""

from __future__ import annotations

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.grafter import Grafter
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir.types import type_of


def as_dtype(writer: Writer, value: ir.Value, source: str, dtype: str) -> ir.Value:
    return value if source == dtype else writer.cast(value, dtype)


def operand_as(grafter: Grafter, value: SSAValue, dtype: str) -> ir.Value:
    return as_dtype(grafter.writer, grafter.value(value), type_of(value).dtype, dtype)


def holding_all(*dtypes: str) -> str:
    """The narrowest type that holds the values of each."""
    return dtypes[0] if len(set(dtypes)) == 1 else "fp32"
