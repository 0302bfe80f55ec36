"""onnx-ir has no sparse tensors, so each is a node of two dense ones while a model is open."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

OP = "SparseConstant"
_WAS_INITIALIZER, _DEFAULT_OF = "was_initializer", "default_of"


def to_nodes(model: onnx.ModelProto) -> None:
    for graph in list(graphs_of(model)):
        for node in graph.node:
            is_constant = (node.domain, node.op_type, len(node.attribute)) == ("", "Constant", 1)
            if is_constant and node.attribute[0].HasField("sparse_tensor"):
                attributes = _attributes_of(node.attribute.pop().sparse_tensor)
                node.op_type = OP
                node.attribute.extend(attributes)
        if isinstance(graph, onnx.GraphProto):
            inputs = {value.name for value in graph.input}
            for tensor in graph.sparse_initializer:
                # The input keeps the name of its default.
                name = tensor.values.name
                result = f"{name}, by default" if name in inputs else name
                kind = {_DEFAULT_OF: name} if name in inputs else {_WAS_INITIALIZER: 1}
                node = helper.make_node(OP, [], [result], **kind)
                node.attribute.extend(_attributes_of(tensor))
                graph.node.append(node)
            del graph.sparse_initializer[:]


def from_nodes(model: onnx.ModelProto) -> None:
    for graph in list(graphs_of(model)):
        initializers = []
        for index, node in enumerate(graph.node):
            if (node.domain, node.op_type) != ("", OP):
                continue
            named = {attribute.name: attribute for attribute in node.attribute}
            tensor = onnx.SparseTensorProto(
                values=named["values"].t, indices=named["indices"].t, dims=named["dims"].ints
            )
            if _WAS_INITIALIZER in named or _DEFAULT_OF in named:
                default_of = named[_DEFAULT_OF].s.decode() if _DEFAULT_OF in named else None
                tensor.values.name = default_of or node.output[0]
                graph.sparse_initializer.append(tensor)
                initializers.append(index)
            else:
                node.op_type = "Constant"
                del node.attribute[:]
                node.attribute.append(helper.make_attribute("sparse_value", tensor))
        for index in reversed(initializers):
            del graph.node[index]


def dense(attributes: Mapping[str, Any]) -> NDArray[Any]:
    values, indices = attributes["values"].numpy(), attributes["indices"].numpy()
    array = np.zeros(attributes["dims"], values.dtype)
    array.put(
        np.ravel_multi_index(indices.T, array.shape) if indices.ndim == 2 else indices, values
    )
    return array


def graphs_of(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending: list[Any] = [model.graph, *model.functions]
    while pending:
        yield (graph := pending.pop())
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _attributes_of(tensor: onnx.SparseTensorProto) -> list[onnx.AttributeProto]:
    return [
        helper.make_attribute("values", tensor.values),
        helper.make_attribute("indices", tensor.indices),
        helper.make_attribute("dims", list(tensor.dims), attr_type=onnx.AttributeProto.INTS),
    ]
