"""The weights of ops that dequantise and multiply at once, as terms over their operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.fx import Node

from opgraft.hosts.fx.kinds import COPIES, RESHAPES, kind_of
from opgraft.hosts.fx.quantised import views
from opgraft.hosts.fx.quantised.bits import Unread
from opgraft.hosts.fx.quantised.nodes import dtype_of, sizes_of
from opgraft.hosts.fx.quantised.plain_ops import Interpreter
from opgraft.ir.digits import Digits, simplified
from opgraft.ir.quantisation import (
    NF4,
    HostKernel,
    Lookup,
    Number,
    Read,
    Stack,
    Term,
    apply,
    changed,
)

aten = torch.ops.aten
Arguments = Mapping[str, Any]

_FP4 = tuple(
    sign * float(torch.tensor(size / 12, dtype=torch.float32, device="cpu"))
    for sign in (1, -1)
    for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)
)
_TABLES = {"nf4": NF4, "fp4": _FP4}
"""bitsandbytes' own."""
_NESTED_BLOCK = 256
_PANELS = {"AVX512": 64, "AVX2": 32}


class Product(NamedTuple):
    x: Node
    weight: Term
    """[output channels, input channels]."""
    bias: Node | None = None
    token_scale: Node | None = None
    kernel: HostKernel = "gemm"


class Operands:
    """Reads of an op's stored operands, for a weight of this `matrix`."""

    def __init__(self, interpreter: Interpreter, matrix: tuple[int, int]) -> None:
        self.interpreter, self.matrix = interpreter, matrix

    def read(self, node: Node, rows: Digits = (), cols: Digits = (), **rest: Any) -> Read:
        while kind_of(node) in (*RESHAPES, *COPIES) and node.target is not aten.view.dtype:
            node = node.all_input_nodes[0]
        self.interpreter.parts[node.name] = node
        axes = (
            digits or ((size, 0),) for digits, size in zip((rows, cols), self.matrix, strict=True)
        )
        return Read(node.name, tuple(map(simplified, axes, self.matrix)), **rest)

    def nibbles(self, node: Node, rows: Digits, cols: Digits, high_first: bool = False) -> Read:
        if dtype_of(node) not in (torch.uint8, torch.int32):
            raise Unread(f"its codes are stored as {str(dtype_of(node)).removeprefix('torch.')}")
        shifts = tuple(range(0, 8 * dtype_of(node).itemsize, 4))[:: -1 if high_first else 1]
        return self.read(node, rows, cols, repeat=len(shifts), bits=4, shifts=shifts)

    def in_blocks(self, node: Node, block: int) -> Read:
        """One value for so many of the flat weight."""
        outputs, inputs = self.matrix
        if inputs % block:
            return self.read(node, ((outputs, inputs),), ((inputs, 1),), repeat=block)
        return self.read(node, ((outputs, inputs // block),), ((block, 0), (inputs // block, 1)))

    def looked_up(self, table: Node, index: Read) -> Read:
        return self.read(table, index=index, index_digit=(math.prod(sizes_of(table)), 1))

    def int4(self, codes: Term, named: Arguments) -> Term:
        """`(codes - 8) * scale + offset`, with those two in pairs [group, output channel]."""
        pairs, group = named["qScaleAndZeros"], named["qGroupSize"]
        groups, outputs, _ = sizes_of(pairs)
        scale = self.read(pairs, ((outputs, 2),), ((group, 0), (groups, 2 * outputs)))
        centred = apply("sub", codes, Number(8))
        return apply("add", apply("mul", centred, scale), replace(scale, start=1))


def _int4_tiles(named: Arguments, operands: Operands) -> Product:
    """Each word holds what one lane of a warp gives the matrix units."""
    packed = named["mat2"]
    if not packed.meta["val"].is_cuda or torch.version.hip:
        raise Unread("its tiles are not laid out as on an NVIDIA GPU")
    tiles, blocks, _, words = sizes_of(packed)
    rows = (8, 32 * words), (tiles, 256 * words * blocks)
    cols = (2, 4), (4, 8 * words), (4, 1), (words, 8), (blocks, 256 * words)
    return Product(
        named["self"], operands.int4(operands.nibbles(packed, rows, cols), named), kernel="gemv"
    )


def _int4_panels(named: Arguments, operands: Operands) -> Product:
    """[panel, input channel, output channels]. The order follows torch's own choice of kernels."""
    (outputs, inputs), packed = operands.matrix, named["mat2"]
    width = _PANELS.get(capability := torch.backends.cpu.get_cpu_capability(), 32)
    inside = ((width // 2, 2), (2, 1)) if capability in _PANELS else ((width, 1),)
    panels, rest = divmod(outputs, width)
    panel = width * stored_inputs(named)  # The activation may be padded to them.

    def codes(count: int, rows: Digits, stride: int) -> Read:
        own = Operands(operands.interpreter, (count, inputs))
        return own.nibbles(packed, rows, ((inputs, stride),))

    whole = codes(outputs - rest, (*inside, (panels, panel)), width) if panels else None
    last = replace(codes(rest or 1, ((rest or 1, 1),), rest), start=panels * panel)
    stacked = Stack(outputs - rest, whole, last) if whole and rest else whole or last
    return Product(named["self"], operands.int4(stacked, named), kernel="gemv")


def _int8(named: Arguments, operands: Operands) -> Product:
    codes = operands.interpreter.term(named["mat2"], operands.matrix)
    scales = operands.read(named["scales"], ((operands.matrix[0], 1),))
    return Product(named["self"], apply("mul", codes, scales), kernel="gemv")


def _scaled(named: Arguments, operands: Operands) -> Product:
    x, (outputs, inputs) = named["self"], operands.matrix
    listed = [
        own if isinstance(own, list) else [own] for own in (named["scale_a"], named["scale_b"])
    ]
    (of_x, *more), (of_weight, *_) = listed
    rows, cols = (tuple(own.meta["val"].shape) for own in (of_x, of_weight))
    by_token = len(rows) == 2 and rows[1] == 1 and str(rows[0]) == str(x.meta["val"].shape[0])
    is_plain = (by_token or all(str(n) == "1" for n in rows)) and dtype_of(of_x) == torch.float32
    by_channel = sizes_of(of_weight)[-1:] == (outputs,) == (math.prod(sizes_of(of_weight)),)
    if more or not is_plain or not (by_channel or math.prod(cols) == 1):
        raise Unread("it scales blocks of the activation")
    if named.get("scale_result") or named.get("contraction_dim"):
        raise Unread("it scales its result, or contracts other axes")
    turned = operands.interpreter.term(named["mat2"], (inputs, outputs))
    codes = changed(turned, lambda read: views.permuted(read, (1, 0)))
    while kind_of(of_weight) is aten.permute:  # All its axes but one have size 1.
        of_weight = of_weight.all_input_nodes[0]
    scale = operands.read(of_weight, ((outputs, int(by_channel)),))
    return Product(x, apply("mul", codes, scale), named["bias"], of_x)


def _flat_codes(packed: Node, operands: Operands) -> Read:
    outputs, inputs = operands.matrix
    if dtype_of(packed) != torch.uint8:
        raise Unread(f"its codes are stored as {str(dtype_of(packed)).removeprefix('torch.')}")
    return operands.nibbles(packed, ((outputs, inputs),), ((inputs, 1),), high_first=True)


def _bitsandbytes_gemm(named: Arguments, operands: Operands) -> Product:
    block = named["blocksize"]
    if named["quant_type"] not in _TABLES:
        raise Unread(f"its codes are {named['quant_type']}")
    codes = Lookup(_TABLES[named["quant_type"]], _flat_codes(named["B"], operands))
    scale: Term = operands.in_blocks(named["absmax"], block)
    if named["absmax_8bit"]:
        inner = operands.looked_up(
            named["absmax_code"], operands.in_blocks(named["absmax_8bit"], block)
        )
        outer = operands.in_blocks(named["absmax"], block * _NESTED_BLOCK)
        scale = apply("add", apply("mul", inner, outer), operands.read(named["absmax_offset"]))
    return Product(named["A"], apply("mul", codes, scale), named["bias"], kernel="dequantize")


def _bitsandbytes_gemv(named: Arguments, operands: Operands) -> Product:
    (outputs, inputs), block, scales = operands.matrix, named["blocksize"], named["absmax"]
    if scales.meta["val"].is_cpu and len(sizes_of(scales)) == 2:  # Repacked for AVX512-BF16.
        rows, cols = ((16, 4), (2, 1), (outputs // 32, 32 * inputs)), ((2, 2), (inputs // 2, 64))
        codes = operands.nibbles(named["B"], rows, cols)
        scale = operands.read(scales, ((outputs, 1),), ((block, 0), (inputs // block, outputs)))
    else:
        codes, scale = _flat_codes(named["B"], operands), operands.in_blocks(scales, block)
    return Product(
        named["A"], apply("mul", operands.looked_up(named["code"], codes), scale), kernel="gemv"
    )


def stored_inputs(named: Arguments) -> int:
    """The weight's input channels, whatever the activation's."""
    if "shapeB" in named:
        return int(named["shapeB"][1])
    if "qGroupSize" in named:
        return int(sizes_of(named["qScaleAndZeros"])[0] * named["qGroupSize"])
    return sizes_of(named["mat2"])["scales" in named]


NAMED_OPS: dict[str, Callable[[Arguments, Operands], Product]] = {
    "aten::_weight_int4pack_mm": _int4_tiles,
    "aten::_weight_int4pack_mm_for_cpu": _int4_panels,
    "aten::_weight_int8pack_mm": _int8,
    "aten::_scaled_mm": _scaled,
    "aten::_scaled_mm_v2": _scaled,
    "bitsandbytes::gemm_4bit": _bitsandbytes_gemm,
    "bitsandbytes::gemv_4bit": _bitsandbytes_gemv,
}
"""By name, so that no library need be installed. The first argument of each is the activation."""
