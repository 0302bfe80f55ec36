"""Reads the three spellings of a quantised layer, and writes each again for a function body.

They are `MatMulNBits`, `DequantizeLinear` before a product, and `MatMulInteger` on a
`DynamicQuantizeLinear`. Each becomes a `Scheme` whose codes lie in rows, one for each output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
from msgspec.structs import replace
from xdsl.ir import SSAValue

from opgraft.common.rounding import ceil_div
from opgraft.hosts.onnx.call import Call, Reader, require
from opgraft.hosts.onnx.nodes import (
    CONTRIB,
    attribute,
    constant_tensor,
    dtype_name,
    input_of,
    kind_of,
)
from opgraft.hosts.onnx.readers import READERS, with_size
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir import core
from opgraft.ir.digits import position, simplified
from opgraft.ir.quantisation import HostKernel, Number, Read, Scheme, Term, name_of
from opgraft.ir.types import KERNEL_DTYPES, NIBBLE_DTYPES, type_of

LEAST_BLOCK = 16
_INT8_LEVEL = 4
_BYTES = ("int8", "uint8")
_SAME_MATRIX = ("Identity", "Transpose")


class _Matrix(NamedTuple):
    """A stored tensor, and whether what was asked for is its transpose."""

    root: ir.Value
    is_turned: bool

    @classmethod
    def of(cls, value: ir.Value, is_turned: bool = False) -> _Matrix:
        while (node := value.producer()) and kind_of(node) in _SAME_MATRIX and node.inputs[0]:
            is_turned ^= kind_of(node) == "Transpose" and [*attribute(node, "perm", [1, 0])] == [
                1,
                0,
            ]
            value = node.inputs[0]
        return cls(value, is_turned)


def _stored(value: ir.Value | None, what: str) -> tuple[tuple[int, ...], str]:
    tensor = constant_tensor(value)
    require(tensor is not None, f"its {what} can be fed, or is computed in the graph")
    assert tensor is not None
    return (*tensor.shape.numpy(),), dtype_name(tensor.dtype)


def _in_blocks(part: str, matrix: tuple[int, int], block: int, pitch: int) -> Read:
    """`pitch` values for each output channel, of which each is for `block` input channels."""
    axes = ((matrix[0], pitch),), ((block, 0), (ceil_div(matrix[1], block), 1))
    return Read(part, tuple(map(simplified, axes, matrix)))


def _packed(read: Read, bits: int) -> Read:
    shifts = tuple(range(0, 8, bits))
    return replace(read, repeat=len(shifts), bits=bits, shifts=shifts) if bits < 8 else read


def _weight(
    call: Call, scheme: Scheme, parts: Mapping[str, ir.Value | None], dtype: str
) -> SSAValue:
    """[input channels, output channels]."""
    given = [call.value(part) for name in scheme.parts if (part := parts[name])]
    return call.build.transpose(call.build.dequantize(scheme, given, dtype), (1, 0))


def _product(call: Call, x: SSAValue, weight: SSAValue, bias: int = 5) -> SSAValue:
    x = with_size(call, x, -1, type_of(weight).shape[0])
    return call.make(core.Matmul, x, weight, *([call.tensor(bias)] if call.has(bias) else []))


def _matmul_nbits(call: Call) -> SSAValue:
    matrix = outputs, inputs = call.attribute("N", 0), call.attribute("K", 0)
    bits, block = call.attribute("bits", 4), call.attribute("block_size", 0)
    require(not call.has(4), "it has a `g_idx`, which onnxruntime itself misreads")
    require(not call.attribute("weight_prepacked"), "its codes are packed for CUDA")
    require(bits in (2, 4, 8), f"its codes have {bits} bits")
    require(block >= LEAST_BLOCK and block.bit_count() == 1, f"its blocks have {block} codes")
    blocks, each, dtype = ceil_div(inputs, block), 8 // bits, call.result.dtype
    parts = {"weight": call.input(1), "scale": call.input(2), "zero": input_of(call.node, 3)}
    shapes = {name: _stored(part, name) for name, part in parts.items() if part}
    counts = {name: (math.prod(shape), own) for name, (shape, own) in shapes.items()}
    scale = _in_blocks("scale", matrix, block, blocks)
    zero: Term = Number(1 << bits - 1)
    expected = {
        "weight": (outputs * blocks * block // each, "uint8"),
        "scale": (outputs * blocks, dtype),
    }
    if "zero" in counts and counts["zero"][1] == "uint8":
        row = ceil_div(blocks, each)
        zero, expected["zero"] = (
            _packed(_in_blocks("zero", matrix, block, row * each), bits),
            (outputs * row, "uint8"),
        )
    elif "zero" in counts:
        zero, expected["zero"] = replace(scale, part="zero"), expected["scale"]
    fits = counts == expected and shapes["weight"][0] == (outputs, blocks, block // each)
    require(
        fits and outputs and inputs,
        "its tensors are empty, or do not have the sizes that it states",
    )
    codes = _packed(_in_blocks("weight", matrix, 1, blocks * block), bits)
    may_round = call.attribute("accuracy_level") == _INT8_LEVEL
    scheme = Scheme(
        matrix, f"int{bits}", codes, zero, scale, host_kernel="gemm", allows_int8=may_round
    )
    return _product(call, call.tensor(0), _weight(call, scheme, parts, dtype))


def _linear_scheme(
    call: Call,
    given: Mapping[str, ir.Value | None],
    is_out_in: bool,
    along_outputs: bool,
    block: int,
    kernel: HostKernel | None,
) -> tuple[Scheme, dict[str, ir.Value | None]]:
    """Of `(weight - zero) * scale`. Blocks, or else the scales, lie along one of the two axes."""
    tensors = {name: _Matrix.of(part, not is_out_in) for name, part in given.items() if part}
    stored = {name: _stored(part.root, name) for name, part in tensors.items()}
    shapes = {
        name: shape[:: -1 if tensors[name].is_turned else 1] for name, (shape, _) in stored.items()
    }
    dtype = stored["weight"][1]
    require(dtype in (*_BYTES, *NIBBLE_DTYPES), f"its codes are {dtype}")
    require(len(shapes["weight"]) == 2 and min(shapes["weight"]), "its weight is no matrix")
    matrix = outputs, inputs = shapes["weight"][0], shapes["weight"][1]
    require(dtype in _BYTES or not inputs % 2, "its rows do not end on a byte")
    require(stored["scale"][1] in KERNEL_DTYPES, f"its scales are {stored['scale'][1]}")
    require(not block % LEAST_BLOCK and block.bit_count() < 2, f"its blocks have {block} codes")
    parts: dict[str, ir.Value | None] = {}

    def read(name: str) -> Read:
        shape, (root, is_turned) = shapes[name], tensors[name]
        parts[name] = root
        if math.prod(shape) == 1:
            return _in_blocks(name, matrix, inputs, 0)
        size = 1 if name == "weight" else block or inputs
        expected = (outputs, ceil_div(inputs, size)) if block or name == "weight" else (outputs,)
        is_right = shape == expected and (name == "weight" or along_outputs != bool(block))
        require(is_right, "its scales are not for each output channel, or blocks of its inputs")
        if is_turned and len(shape) == 2:
            parts[name] = call.weights.transposed(root)
            require(parts[name], "its weight is stored (in, out), and other ops read it too")
        return _in_blocks(name, matrix, size, ceil_div(inputs, size))

    codes, zero = read("weight"), read("zero") if "zero" in tensors else Number(0)
    return Scheme(
        matrix, name_of(codes, dtype), codes, zero, read("scale"), host_kernel=kernel
    ), parts


def dequantizer_of(node: ir.Node) -> tuple[ir.Node, bool] | None:
    """The `DequantizeLinear` that gives a product its weight, and whether that is (out, in)."""
    if (weight := input_of(node, 1)) is None:
        return None
    source, is_out_in = _Matrix.of(weight, bool(attribute(node, "transB")))
    maker = source.producer()
    return (maker, is_out_in) if maker and kind_of(maker) == "DequantizeLinear" else None


def _after_dequantize(dense: Reader) -> Reader:
    def read(call: Call) -> Any:
        if not (found := dequantizer_of(call.node)):
            return dense(call)
        (node, is_out_in), dtype = found, call.result.dtype
        is_static = kind_of(_Matrix.of(call.input(0)).root.producer()) == "DequantizeLinear"
        require(
            not is_static, "its activation has a stored scale, so onnxruntime multiplies integers"
        )
        require(
            node.attributes.keys() <= {"axis", "block_size"}, "its result has a type of its own"
        )
        given = {name: input_of(node, at) for at, name in enumerate(("weight", "scale", "zero"))}
        along_outputs = attribute(node, "axis", 1) % 2 != is_out_in
        kernel: HostKernel | None = None if is_out_in else "dequantize"
        read = _linear_scheme(
            call, given, is_out_in, along_outputs, attribute(node, "block_size", 0), kernel
        )
        weight = _weight(call, *read, dtype)
        weight = weight.owner.operands[0] if attribute(call.node, "transB") else weight  # type: ignore[union-attr]
        return dense(call.reading(call.input(1), weight))

    return read


def _on_rounded(
    call: Call, x: ir.Value | None, given: Mapping[str, ir.Value | None], bias: int
) -> SSAValue:
    require(x is not None and call.float_type(x).dtype == call.result.dtype == "fp32")
    assert x is not None
    scheme, parts = _linear_scheme(call, given, False, True, 0, "gemm")
    require(scheme.name in _BYTES)
    rounded = call.build.unary(core.DynamicQuantize, call.value(x))
    return _product(call, rounded, _weight(call, scheme, parts, "fp32"), bias)


def _quantiser(codes: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None) -> ir.Node:
    node = codes.producer() if codes else None
    is_whole = (
        node
        and kind_of(node) == "DynamicQuantizeLinear"
        and (*node.outputs,) == (codes, scale, zero)
    )
    require(is_whole, "its activation is not the result of a DynamicQuantizeLinear")
    assert node
    return node


def _factors(value: ir.Value | None, depth: int = 2) -> list[ir.Value | None]:
    node = value.producer() if value else None
    if depth and node and kind_of(node) == "Mul":
        return [factor for own in node.inputs for factor in _factors(own, depth - 1)]
    return [value]


def integer_product_of(last: ir.Node) -> tuple[ir.Node, list[ir.Value]] | None:
    """The `MatMulInteger` whose sums it scales, and the two other factors."""
    factors = _factors(last.outputs[0]) if kind_of(last) == "Mul" else []
    makers = {factor: factor.producer() for factor in factors if factor}
    scales = [
        f for f in factors if f and kind_of(makers[f]) in ("", "Constant", "DynamicQuantizeLinear")
    ]
    for cast in makers.values() if (len(factors), len(scales)) == (3, 2) else ():
        sums = cast.inputs[0] if cast and kind_of(cast) == "Cast" else None
        if sums and (product := sums.producer()) and kind_of(product) == "MatMulInteger":
            return product, scales
    return None


def _scaled_integers(call: Call) -> Any:
    if not (found := integer_product_of(call.node)):
        return READERS["Mul"](call)
    product, factors = found
    own, stored = factors if constant_tensor(factors[0]) is None else factors[::-1]
    x = _quantiser(product.inputs[0], own, input_of(product, 2)).inputs[0]
    given = {"weight": product.inputs[1], "scale": stored, "zero": input_of(product, 3)}
    return _on_rounded(call, x, given, bias=2)


def _dynamic_quantize_matmul(call: Call) -> SSAValue:
    given = {"weight": call.input(1), "scale": call.input(2), "zero": input_of(call.node, 3)}
    return _on_rounded(call, call.input(0), given, bias=4)


def _matmul_integer_to_float(call: Call) -> SSAValue:
    x = _quantiser(call.input(0), call.input(2), input_of(call.node, 4)).inputs[0]
    given = {"weight": call.input(1), "scale": call.input(3), "zero": input_of(call.node, 5)}
    return _on_rounded(call, x, given, bias=6)


def _unread(why: str) -> Reader:
    def read(call: Call) -> Any:
        require(False, why)

    return read


QUANTISED: dict[str, Reader] = {
    f"{CONTRIB}.MatMulNBits": _matmul_nbits,
    **{kind: _after_dequantize(READERS[kind]) for kind in ("MatMul", "Gemm")},
    "Mul": _scaled_integers,
    f"{CONTRIB}.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    f"{CONTRIB}.MatMulIntegerToFloat": _matmul_integer_to_float,
    f"{CONTRIB}.MatMulBnb4": _unread("opgraft has no ONNX kernel for bitsandbytes' tables"),
    **dict.fromkeys(
        ("QLinearMatMul", f"{CONTRIB}.QGemm"), _unread("its activation has a stored scale")
    ),
}


def format_of(node: ir.Node) -> str | None:
    """Names the format of a layer with a quantised weight, for a remark."""
    if kind_of(node) in ("MatMul", "Gemm"):
        return "DequantizeLinear" if dequantizer_of(node) else None
    if kind_of(node) == "Mul":
        return "MatMulInteger" if integer_product_of(node) else None
    return node.op_type if kind_of(node) in QUANTISED else None


class Products:
    """Writes the nodes that a quantised layer was read from, which onnxruntime runs as before."""

    def __init__(self, writer: Writer, value: Callable[[SSAValue], ir.Value]) -> None:
        self._writer, self._value = writer, value
        self._written: dict[object, Any] = {}

    def write(self, x: SSAValue, weight: core.Dequantize) -> ir.Value:
        """`x @ weight.T` in fp32. A gate and an up projection may be rows of one weight."""
        scheme, parts = weight.attrs, dict(zip(weight.attrs.parts, weight.operands, strict=True))
        cast = x.owner
        narrow = cast.input if isinstance(cast, core.Cast) else x
        if (key := (narrow, *map(self._value, parts.values()))) not in self._written:
            self._written[key] = self._whole(narrow, scheme, parts)
        result, shape = self._written[key], type_of(parts["weight"]).shape
        if scheme.matrix[0] != shape[0]:
            codes = scheme.stored_codes
            pitch = math.prod(map(int, shape[1:])) * codes.repeat
            first, step = codes.start // pitch, max(position(codes.axes[0], 1) // pitch, 1)
            result = self._writer.slice(result, -1, first, first + step * scheme.matrix[0], step)
        return (
            result if type_of(parts["scale"]).dtype == "fp32" else self._writer.cast(result, "fp32")
        )

    def _whole(self, x: SSAValue, scheme: Scheme, parts: Mapping[str, SSAValue]) -> ir.Value:
        writer, shape, inputs = self._writer, type_of(parts["weight"]).shape, scheme.matrix[1]
        weight, scale, *zero = (
            self._value(parts[n]) for n in ("weight", "scale", "zero") if n in parts
        )

        def transposed(matrix: ir.Value) -> ir.Value:
            # Without `perm`, onnxruntime 1.30 aborts as it moves this past a DequantizeLinear.
            return writer.node("Transpose", matrix, perm=[1, 0])

        if isinstance(x.owner, core.DynamicQuantize):
            if (source := x.owner.input) not in self._written:
                self._written[source] = writer.nodes(
                    "DynamicQuantizeLinear", [self._value(source)], 3, ""
                ).outputs
            codes, step, centre = self._written[source]
            sums = writer.node("MatMulInteger", codes, transposed(weight), centre, *zero)
            return writer.node("Mul", writer.cast(sums, "fp32"), writer.node("Mul", step, scale))
        rows, dtype = self._value(x), type_of(parts["scale"]).dtype
        rows = rows if type_of(x).dtype == dtype else writer.cast(rows, dtype)
        if len(shape) == 3:
            bits = scheme.stored_codes.bits or 8
            sizes = {
                "N": shape[0],
                "K": inputs,
                "bits": bits,
                "block_size": int(shape[2]) * 8 // bits,
            }
            sizes["accuracy_level"] = _INT8_LEVEL * scheme.allows_int8
            return writer.nodes(
                "MatMulNBits", [rows, weight, scale, *zero], 1, CONTRIB, **sizes
            ).outputs[0]
        in_blocks, is_in_out = type_of(parts["scale"]).rank == 2, bool(scheme.host_kernel)
        # One scale needs no axis, and opsets before 13 have none.
        has_one = math.prod(map(int, type_of(parts["scale"]).shape)) == 1 and not in_blocks
        how = {} if has_one else {"axis": int(in_blocks != is_in_out)}
        if in_blocks:
            how["block_size"] = max(1 << (scheme.group - 1).bit_length(), LEAST_BLOCK)
        if is_in_out:
            weight = transposed(weight)
            scale, *zero = (transposed(own) if in_blocks else own for own in (scale, *zero))
        dense = writer.node("DequantizeLinear", weight, scale, *zero, **how)
        return writer.node("MatMul", rows, dense if is_in_out else transposed(dense))
