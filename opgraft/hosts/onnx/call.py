"""The context in which a reader turns one node into `core` ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from xdsl.ir import SSAValue

from opgraft.hosts.onnx.nodes import attribute, constant_tensor, dtype_name, input_of, kind_of
from opgraft.hosts.onnx.shapes import Shapes
from opgraft.hosts.onnx.weights import Weights
from opgraft.hosts.onnx.writer import Writer
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Op
from opgraft.ir.types import FLOAT_DTYPES, TensorType

_SAME_NUMBER = ("Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_ONLY_SHAPE_OR_TYPE = {
    **dict.fromkeys(("Cast", "CastLike"), "to saturate round_mode"),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), "axes"),
    **dict.fromkeys(
        ("ReduceMean", "ReduceSum", "ReduceSumSquare"), "keepdims noop_with_empty_axes"
    ),
    **dict.fromkeys(("Conv", "com.microsoft.FusedConv"), "kernel_shape dilations"),
    "Reshape": "allowzero",
    "Flatten": "axis",
    "Split": "split num_outputs",
    "Pad": "mode",
}
"""For the nodes that are read, these attributes say no more than the type of the result does."""


class NotCore(Exception):
    """The node has an input or attribute that `core` ops cannot express. It may say which."""


def require(holds: object, why: str = "") -> None:
    if not holds:
        raise NotCore(why)


@dataclass(frozen=True)
class Call:
    node: ir.Node
    shapes: Shapes
    build: CoreBuilder
    value: Callable[[ir.Value], SSAValue]
    writer: Writer
    """Adds nodes to the host's graph. They stay only if a grafted op comes to read them."""
    weights: Weights
    _asked: set[str] = field(default_factory=set)

    def has_read_every_attribute(self) -> bool:
        """One that no reader knows, as of a later opset, may change what the node means."""
        unread = self.node.attributes.keys() - self._asked
        return unread <= set(_ONLY_SHAPE_OR_TYPE.get(kind_of(self.node), "").split())

    @property
    def result(self) -> TensorType:
        return self.float_type(self.node.outputs[0])

    def float_type(self, value: ir.Value | None) -> TensorType:
        type_ = None if value is None else self.shapes.type_of(value)
        if not isinstance(type_, TensorType) or type_.dtype not in FLOAT_DTYPES:
            raise NotCore
        return type_

    def reading(self, given: ir.Value, value: SSAValue) -> Call:
        """The same call, with `value` for one of its inputs."""
        return replace(self, value=lambda own: value if own is given else self.value(own))

    def has(self, index: int) -> bool:
        return input_of(self.node, index) is not None

    def input(self, index: int) -> ir.Value:
        if (value := input_of(self.node, index)) is None:
            raise NotCore
        return value

    def attribute(self, name: str, default: Any = None) -> Any:
        self._asked.add(name)
        return attribute(self.node, name, default)

    def tensor(self, index: int) -> SSAValue:
        self.float_type(self.input(index))
        return self.value(self.input(index))

    def operand(self, index: int) -> SSAValue:
        """Like `tensor`, but a single known number becomes a constant of the result's type."""
        number = self.number(self.input(index))
        if number is None or not math.isfinite(number):
            return self.tensor(index)
        return self.build.constant(number, self.result.dtype)

    def integers(self, index: int, name: str, default: Sequence[int] | None = None) -> list[int]:
        """An argument that is an attribute in old opsets, and an input in later ones."""
        given = input_of(self.node, index)
        found = self.attribute(name, default) if given is None else self.shapes.integers(given)
        if found is None:
            raise NotCore
        return list(found)

    def make(self, kind: type[Op[Any]], *operands: SSAValue, attrs: Any = None) -> SSAValue:
        return self.build.add_op(kind.of(operands, [self.result], attrs))

    def number(self, value: ir.Value | None) -> float | None:
        """Only casts to the usual floats are followed: others saturate, or round another way."""
        dtypes = []
        while value is not None:
            sizes, dtype = self.shapes.sizes_of(value), self.shapes.dtype_of(value)
            if sizes is None or dtype is None or any(size != 1 for size in sizes):
                return None
            if integers := self.shapes.integers(value):
                number = np.array(integers[0])
                break
            if (tensor := constant_tensor(value)) is not None and dtype.is_floating_point():
                number = tensor.numpy()
                break
            node = value.producer()
            if (
                node is None
                or kind_of(node) not in _SAME_NUMBER
                or dtype_name(dtype) not in FLOAT_DTYPES
            ):
                return None
            dtypes.append(dtype.numpy())
            value = node.inputs[0]
        else:
            return None
        with np.errstate(over="ignore"):
            return float(functools.reduce(np.ndarray.astype, reversed(dtypes), number).item())


Reader = Callable[[Call], SSAValue | Sequence[SSAValue | None]]
"""Gives the node's result, or each of them. None stands for one that nothing may read."""
