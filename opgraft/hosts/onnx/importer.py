"""Reads one ONNX graph into `core` ops. A value's name is its host id."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from opgraft.hosts.onnx import sparse
from opgraft.hosts.onnx.attention import GROUP_QUERY
from opgraft.hosts.onnx.call import Call, NotCore, Reader, require
from opgraft.hosts.onnx.grafter import Scope
from opgraft.hosts.onnx.nodes import (
    VIEWS,
    constant_tensor,
    graph_of,
    has_plain_flags,
    input_of,
    is_read,
    kind_of,
    reads,
)
from opgraft.hosts.onnx.quantised import format_of
from opgraft.hosts.onnx.selects import is_only_selected_by
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Op, Remark, add_host_ids
from opgraft.ir.types import UnknownType, may_be_equal, type_of

_MOST_OPERANDS = 512
_SITES = {
    **dict.fromkeys(
        ("MatMul", "Gemm", "com.microsoft.FusedMatMul", "com.microsoft.FusedGemm"), "linear"
    ),
    **dict.fromkeys(("Conv", "com.microsoft.FusedConv", "ConvTranspose"), "pointwise_conv"),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), "rms_norm"),
    "com.microsoft.SkipSimplifiedLayerNormalization": "rms_norm",
    **dict.fromkeys(("LayerNormalization", "com.microsoft.SkipLayerNormalization"), "layer_norm"),
    **dict.fromkeys(("RotaryEmbedding", "com.microsoft.RotaryEmbedding"), "rope"),
    **dict.fromkeys((GROUP_QUERY, "Attention"), "decode_attention"),
}


class Importer:
    def __init__(self, scope: Scope, readers: Mapping[str, Reader]) -> None:
        self.scope, self.readers = scope, readers
        self.graph, self.shapes = scope.graph, scope.shapes
        self.block = Block()
        self.values: dict[ir.Value, SSAValue] = {}
        self.imported: set[ir.Node] = set()
        """The nodes that became `core` ops."""

    def run(self) -> ModuleOp:
        for node in list(self.graph):
            if kind_of(node) not in ("Constant", sparse.OP):
                self._add(node)
        self.block.add_op(core.Output.of(self._operands(self.graph.outputs), ()))
        return ModuleOp(Region(self.block))

    def _add(self, node: ir.Node) -> None:
        results: Sequence[SSAValue | None]
        try:
            results = self._core(node)
        except NotCore as cause:
            operands = [] if _is_no_reader(node) else self._operands(reads(node))
            types = [*map(self.shapes.type_of, node.outputs)]
            self.block.add_op(op := core.Opaque.of(operands, types, core.HostOpName(node.op_type)))
            results = op.results
            if missed := self._missed(node, str(cause)):
                op.remarks = (missed,)
        for value, result in zip(node.outputs, results, strict=False):
            if result is not None and value.name:
                self._define(value, result)

    def _operands(self, values: Sequence[ir.Value]) -> list[SSAValue]:
        """Many are read in groups, since xDSL copies all of an op's operands to change one."""
        operands = [*map(self._value, values)]
        if len(operands) <= _MOST_OPERANDS:
            return operands
        parts = (operands[i : i + _MOST_OPERANDS] for i in range(0, len(operands), _MOST_OPERANDS))
        groups = [core.Opaque.of(p, [UnknownType()], core.HostOpName("operands")) for p in parts]
        self.block.add_ops(groups)
        return [group.result for group in groups]

    def _missed(self, node: ir.Node, cause: str) -> Remark | None:
        """The remark for a node that is plainly a site, and could not be read."""
        stored = format_of(node)
        pattern, x = "linear" if stored else _SITES.get(kind_of(node)), input_of(node, 0)
        if not pattern or x is None or kind_of(node) not in (*self.readers, "ConvTranspose"):
            return None
        if pattern == "pointwise_conv" and not self._has_one_pixel(input_of(node, 1)):
            return None
        if pattern == "linear" and not stored and not _is_view_of_stored(input_of(node, 1)):
            return None
        if cause:
            reason = cause
        elif self.shapes.sizes_of(x) is None:
            reason = "the graph does not show how many axes its input has"
        elif kind_of(node) == "ConvTranspose":
            reason = "it is a transposed convolution"
        else:
            reason = f"opgraft cannot read a {node.op_type} with these operands and attributes"
        reason = f"its weight is quantised for {stored}, and {reason}" if stored else reason
        return Remark(pattern, reason, str(node.outputs[0].name))

    def _has_one_pixel(self, weight: ir.Value | None) -> bool:
        sizes = self.shapes.sizes_of(weight) if weight is not None else None
        return sizes is not None and set(sizes[2:]) == {1}

    def _core(self, node: ir.Node) -> Sequence[SSAValue | None]:
        if not (reader := self.readers.get(kind_of(node))) or len(node.inputs) > _MOST_OPERANDS:
            raise NotCore
        ops: list[Operation] = []
        try:
            require(has_plain_flags(node))
            build, scope = CoreBuilder(ops.append), self.scope
            call = Call(node, self.shapes, build, self._value, scope.writer, scope.weights)
            found = reader(call)
            require(call.has_read_every_attribute())
            results = [found] if isinstance(found, SSAValue) else list(found)
            for op in ops:
                op.verify_()
            self._check(node, results)
        except (NotCore, VerifyException) as error:
            while ops:
                ops.pop().erase()
            raise error if isinstance(error, NotCore) else NotCore from None
        self.block.add_ops(ops)
        self.imported.add(node)
        last = results[0].owner if results[0] else None
        # A pattern may end just before the node's own last reshape.
        if isinstance(last, core.Reshape) and last.input.owner in ops:
            add_host_ids(last.input, (str(node.outputs[0].name),))
        return results

    def _check(self, node: ir.Node, results: Sequence[SSAValue | None]) -> None:
        require(len(results) >= len(node.outputs))
        for value, result in zip(node.outputs, results, strict=False):
            if result is None:
                require(not is_read(value))
            elif (sizes := self.shapes.sizes_of(value)) is not None:
                shape = type_of(result).shape
                dims = (size if isinstance(size, int) else "" for size in sizes)
                require(len(shape) == len(sizes) and all(map(may_be_equal, shape, dims)))

    def _value(self, value: ir.Value) -> SSAValue:
        if value in self.values:
            return self.values[value]
        node, types = value.producer(), [self.shapes.type_of(value)]
        op: Op[Any]
        if node is None or kind_of(node) == sparse.OP or constant_tensor(value) is not None:
            op = core.Input.of((), types, core.Given(constant_tensor(value) is not None))
        elif graph_of(value) is not self.graph and _is_view_of_stored(value):
            self._add(node)
            return self.values[value]
        else:
            op = core.Opaque.of((), types, core.HostOpName(node.op_type))
        self.block.add_op(op)
        self._define(value, op.result)
        return op.result

    def _define(self, value: ir.Value, result: SSAValue) -> None:
        self.values[value] = result
        add_host_ids(result, (str(value.name),))


def _is_no_reader(node: ir.Node) -> bool:
    """`release_shapes` finds a `Shape` another value, and a product reads through its quantiser."""
    if kind_of(node) != "DynamicQuantizeLinear":
        return kind_of(node) == "Shape" or _is_guard(node) or is_only_selected_by(node)
    return all("MatMulInteger" in reader.op_type for reader in node.outputs[0].consumers())


def _is_guard(node: ir.Node) -> bool:
    """The test in `Where(IsNaN(softmax), 0, softmax)`."""
    is_test = (
        kind_of(node) == "IsNaN"
        and node.inputs[0]
        and kind_of(node.inputs[0].producer()) == "Softmax"
    )
    return bool(is_test) and all(
        kind_of(reader) == "Where" for reader in node.outputs[0].consumers()
    )


def _is_view_of_stored(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) and kind_of(node) in VIEWS:
        value = node.inputs[0]
    return constant_tensor(value) is not None
