"""What a reader is given: one call of an ATen op."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from xdsl.ir import SSAValue

from opgraft.hosts.fx.internals import schema_of
from opgraft.hosts.fx.types import dim_of, ir_type
from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import Op
from opgraft.ir.types import FLOAT_DTYPES, TensorType, type_of


class NotCore(Exception):
    """The node has an argument that its core op cannot express."""


class Call:
    """A node whose result is a tensor, with its arguments by their names in its schema."""

    def __init__(
        self, build: CoreBuilder, value: Callable[[Node], SSAValue], node: Node, result: TensorType
    ) -> None:
        self.build, self.value, self.node, self.result = build, value, node, result

    def argument(self, index: int) -> Any:
        if index < len(self.node.args):
            return self.node.args[index]
        return [*by_name(self.node.target, self.node.args, self.node.kwargs).values()][index]

    def tensor(self, argument: Any) -> SSAValue:
        """A float tensor as it is."""
        is_tensor = isinstance(argument, Node) and isinstance(ir_type(argument), TensorType)
        if not is_tensor or type_of(self.value(argument)).dtype not in FLOAT_DTYPES:
            raise NotCore
        return self.value(argument)

    def promoted(self, argument: Any) -> SSAValue:
        """A float tensor or a number, in the result's type."""
        if not isinstance(argument, Node):
            return self.build.constant(finite(argument), self.result.dtype)
        if isinstance(size := argument.meta.get("val"), torch.SymInt):
            if isinstance(dim := dim_of(size), int):
                return self.promoted(dim)
            scalar = TensorType.of((), self.result.dtype)
            return self.build.add_op(core.Size.of((), [scalar], core.DimName(dim)))
        return self.build.cast(self.tensor(argument), self.result.dtype)

    def make(self, kind: type[Op[Any]], *operands: SSAValue, attrs: Any = None) -> Op[Any]:
        return kind.of(operands, [self.result], attrs)


Reader = Callable[[Call], Op[Any]]


def by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of a call of an ATen op, in the order of its schema."""
    defaults = {argument.name: argument.default_value for argument in schema_of(target).arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def finite(number: object) -> float:
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise NotCore
    return float(number)


def integers(*numbers: Any) -> tuple[int, ...]:
    if not all(isinstance(number, int) for number in numbers):
        raise NotCore
    return numbers
