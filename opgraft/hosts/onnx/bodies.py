"""The model-local function that runs in a grafted node's place where our library is not loaded."""

from __future__ import annotations

import onnx_ir as ir

from opgraft.hosts.onnx.emitter import Emitter
from opgraft.hosts.onnx.nodes import Names
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN, Signature, op_type_for
from opgraft.hosts.onnx.writer import Writer


def function_for(signature: Signature, opset: int) -> ir.Function:
    op, nodes = signature.op(), list[ir.Node]()
    writer = Writer(opset, Names(), nodes.append)
    inputs = [ir.Value(name=name) for name in op.operand_names(op.attrs)]
    given = dict(zip(op.operands, inputs, strict=True))
    outputs = [*map(Emitter(writer, given.get).value, op.results)]
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": opset})
    spec = ir.Attr(ATTRIBUTE, ir.AttributeType.STRING, None)
    name = op_type_for(signature.pattern, signature.text)
    return ir.Function(DOMAIN, name, graph=graph, attributes=[spec])
