"""The model-local function that runs in a grafted node's place where our library is not loaded."""

from __future__ import annotations

import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.emitter import Emitter
from opgraft.hosts.onnx.nodes import Names
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Operand, Signature, op_type_for
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir import core


def function_for(signature: Signature, opset: int) -> ir.Function:
    op, nodes = signature.op(), list[ir.Node]()
    writer = Writer(opset, Names(), nodes.append)
    inputs = [ir.Value(name=name) for name in op.operand_names(op.attrs)]
    arguments = dict(zip(op.operands, zip(inputs, signature.operands, strict=True), strict=True))

    def given(value: SSAValue) -> ir.Value | None:
        # Widened before it is unpacked: onnxruntime cannot fold every step on a 16-bit type.
        cast = value.owner if isinstance(value.owner, core.Cast) else None
        if cast and cast.input in arguments and arguments[cast.input][1].panels:
            packed, operand = arguments[cast.input]
            return _unpacked(writer, writer.cast(packed, cast.type.dtype), operand)
        return _unpacked(writer, *arguments[value]) if value in arguments else None

    outputs = [*map(Emitter(writer, given).value, op.results)]
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": opset})
    spec = ir.Attr(ATTRIBUTE, ir.AttributeType.STRING, None)
    name = op_type_for(signature.pattern, signature.text)
    return ir.Function(DOMAIN, name, graph=graph, attributes=[spec])


def _unpacked(writer: Writer, value: ir.Value, operand: Operand) -> ir.Value:
    """All of it is constant, so onnxruntime does it once, when it loads the model."""
    if not operand.panels:
        return value
    count, depth, width = map(int, operand.stored_shape)
    axis, channels = operand.panels.axis, int(operand.shape[operand.panels.axis])
    value = writer.node("Transpose", value, perm=[1, 0, 2] if axis else [0, 2, 1])
    shape = [depth, count * width] if axis else [count * width, depth]
    value = writer.node("Reshape", value, writer.integers(shape))
    return value if channels == count * width else writer.slice(value, axis, 0, channels)
