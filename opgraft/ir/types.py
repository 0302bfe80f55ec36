"""Types of IR values. Unlike xDSL's own tensor type, a dynamic dim keeps its name."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from xdsl.ir import Data, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from opgraft.ir.sizes import Dim as Dim
from opgraft.ir.sizes import Polynomial, as_dim

Shape = tuple[Dim, ...]

KernelDType = Literal["bf16", "fp16", "fp32"]
"""The element types that kernels read and write."""
KERNEL_DTYPES: tuple[KernelDType, ...] = get_args(KernelDType)
FLOAT_DTYPES = (*KERNEL_DTYPES, "fp64")
INDEX_DTYPES = ("int64", "int32")
INTEGER_DTYPES = (*INDEX_DTYPES, "int16", "int8", "uint8")
NIBBLE_DTYPES = ("int4", "uint4")
"""Only ONNX has these. Two share a byte, the first in its low bits."""
FP8_DTYPES = ("e4m3", "e5m2", "e8m0")


class ElementType(NamedTuple):
    """Its size, and what each framework calls it."""

    bits: int
    torch: str
    onnx: str
    mlir: str


ELEMENT_TYPES = {
    "bf16": ElementType(16, "bfloat16", "BFLOAT16", "bf16"),
    "fp16": ElementType(16, "float16", "FLOAT16", "f16"),
    "fp32": ElementType(32, "float32", "FLOAT", "f32"),
    "fp64": ElementType(64, "float64", "DOUBLE", "f64"),
    "bool": ElementType(8, "bool", "BOOL", "i1"),
    "e4m3": ElementType(8, "float8_e4m3fn", "FLOAT8E4M3FN", "f8E4M3FN"),
    "e5m2": ElementType(8, "float8_e5m2", "FLOAT8E5M2", "f8E5M2"),
    "e8m0": ElementType(8, "float8_e8m0fnu", "FLOAT8E8M0", "f8E8M0FNU"),
    "uint4": ElementType(4, "uint4", "UINT4", "ui4"),
    "int4": ElementType(4, "int4", "INT4", "si4"),
    "uint8": ElementType(8, "uint8", "UINT8", "ui8"),
    "int8": ElementType(8, "int8", "INT8", "si8"),
    "int16": ElementType(16, "int16", "INT16", "si16"),
    "int32": ElementType(32, "int32", "INT32", "i32"),
    "int64": ElementType(64, "int64", "INT64", "i64"),
}
"""A value of any other type keeps its host's name for it, and no fused op reads it."""


def element_bytes(dtype: str) -> int:
    """Rounded up. A type that the table lacks has its bits in its name."""
    if dtype in ELEMENT_TYPES:
        return -(-ELEMENT_TYPES[dtype].bits // 8)
    bits = re.search(r"\d+", dtype)
    return -(-int(bits.group()) // 8) if bits else 1


@irdl_attr_definition
class TensorType(Data[tuple[Shape, str]], TypeAttribute):
    """Written `bf16[batch, 1, 576]`. There are no strides: kernels read those at launch."""

    name = "core.tensor"

    @classmethod
    def of(cls, shape: Sequence[Dim], dtype: str) -> TensorType:
        return cls((tuple(shape), dtype))

    @property
    def shape(self) -> Shape:
        return self.data[0]

    @property
    def dtype(self) -> str:
        return self.data[1]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_scalar(self) -> bool:
        return all(dim == 1 for dim in self.shape)

    def is_per_channel(self, channels: Dim) -> bool:
        """Whether it holds one value for each position of the last axis, and no more."""
        return self.shape[-1:] == (channels,) and all(dim == 1 for dim in self.shape[:-1])

    @property
    def text(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> TensorType:
        def parse_factor() -> Any:
            size = parser.parse_optional_integer(allow_boolean=False, allow_negative=False)
            dim = parser.parse_identifier_or_str_literal(" as a dim") if size is None else size
            factor = Polynomial.of(dim)
            return factor * parse_factor() if parser.parse_optional_punctuation("*") else factor

        def parse_dim() -> Any:
            term = parse_factor()
            rest = Polynomial.of(parse_dim()) if parser.parse_optional_punctuation("+") else 0
            return as_dim(term + rest)

        dtype = parser.parse_identifier(context_msg=" as an element type")
        return cls.of(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_dim), dtype)

    def print_bare(self, printer: Printer) -> None:
        def print_dim(dim: Dim) -> None:
            if isinstance(dim, int):
                printer.print_int(dim)
            elif isinstance(dim, str):
                printer.print_identifier_or_string_literal(dim)
            else:
                printer.print_string(dim.text(lambda n: n if n.isidentifier() else json.dumps(n)))

        printer.print_string(self.dtype)
        with printer.in_square_brackets():
            printer.print_list(self.shape, print_dim)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Shape, str]:
        with parser.in_angle_brackets():
            return cls.parse_bare(parser).data

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            self.print_bare(printer)


@irdl_attr_definition
class UnknownType(ParametrizedAttribute, TypeAttribute):
    """Anything but a dense tensor of known rank. Only opaque ops and outputs read one."""

    name = "core.unknown"


def type_of(value: SSAValue) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise VerifyException("expected a tensor, not a value of unknown type")
    return value.type


def static_size(dims: Sequence[Dim]) -> int | None:
    """The product of `dims`, or None if one of them is dynamic."""
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(dims) else None


def dynamic_dims(shape: Shape) -> int:
    return sum(not isinstance(dim, int) for dim in shape)


def may_be_equal(first: Dim, second: Dim) -> bool:
    return first == second or static_size([first, second]) is None


def without_unit_dims(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def broadcast_shape(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    return tuple(b if a == 1 else a for a, b in zip(*padded, strict=True))


def broadcasts_to(source: Shape, result: Shape) -> bool:
    pairs = zip(reversed(source), reversed(result), strict=False)
    return len(source) <= len(result) and all(dim in (1, size) for dim, size in pairs)


def matmul_shape(lhs: Shape, rhs: Shape) -> Shape:
    return (*broadcast_shape(lhs[:-2], rhs[:-2]), *lhs[-2:-1], rhs[-1])


def widens(source: str, result: str) -> bool:
    """Whether a cast from `source` to `result` loses no bit."""
    return source in ("bf16", "fp16") and result == "fp32"


def as_kernel_dtype(dtype: str) -> KernelDType:
    assert dtype in KERNEL_DTYPES
    return dtype
