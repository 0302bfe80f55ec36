"""The `core` dialect: the few tensor ops that patterns are written in, whatever the host.

Nothing promotes implicitly: both operands of a binary op have the result's element type.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def

from opgraft.ir.literals import LiteralAttr
from opgraft.ir.op import Attrs, AttrsT, Op
from opgraft.ir.types import (
    Dim,
    Shape,
    TensorType,
    UnknownType,
    broadcast_shape,
    matmul_shape,
    may_be_equal,
    static_size,
    type_of,
)


class Number(Attrs, frozen=True):
    value: float


class DimName(Attrs, frozen=True):
    dim: str


class Axes(Attrs, frozen=True):
    axes: tuple[int, ...]


class Range(Attrs, frozen=True):
    axis: int
    start: int
    stop: int
    step: int = 1


class Scales(Attrs, frozen=True):
    alpha: float = 1.0
    beta: float = 1.0


class HostOpName(Attrs, frozen=True):
    op: str


class Input(Op[Attrs]):
    """A value that the graph is given: an argument, a parameter or a stored constant."""

    name = "core.input"
    traits = traits_def()


class Output(Op[Attrs]):
    name = "core.output"
    traits = traits_def()


class Opaque(Op[HostOpName]):
    """Any other host node, with all that it reads. It may have effects: never merged or dropped."""

    name = "core.opaque"
    attrs_type = HostOpName
    traits = traits_def()


class Computation(Op[AttrsT]):
    """A pure function from tensors to one tensor."""

    arities: ClassVar[tuple[int, ...]]

    def verify_(self) -> None:
        counts = " or ".join(map(str, self.arities))
        self.require(len(self.operands) in self.arities, f"takes {counts} operands")
        self.require(len(self.results) == 1, "has one result")
        types = (*self.operand_types, *self.result_types)
        self.require(all(isinstance(t, TensorType) for t in types), "works on tensors")
        shape, dtype = self.expected_type()
        fits = len(shape) == self.type.rank and all(map(may_be_equal, shape, self.type.shape))
        self.require(
            fits and dtype == self.type.dtype, f"returns {TensorType.of(shape, dtype).text}"
        )

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        """The result's shape and element type, from operands that it has checked."""
        return (), self.type.dtype


class Constant(Computation[Number]):
    """A scalar. It keeps its full precision, as a Python number does in torch."""

    name = "core.constant"
    attrs_type = Number
    arities = (0,)


class Size(Computation[DimName]):
    """A dynamic dim used as a scalar, as in `sum / width`."""

    name = "core.size"
    attrs_type = DimName
    arities = (0,)


class Unary(Computation[AttrsT]):
    arities = (1,)

    @property
    def input(self) -> SSAValue:
        return self.operands[0]

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        source = type_of(self.input)
        return self.shape_from(source.shape), source.dtype

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        return source


class Cast(Unary[Attrs]):
    name = "core.cast"

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        return type_of(self.input).shape, self.type.dtype


class Reshape(Unary[Attrs]):
    """The same elements in the same order, in the result's shape."""

    name = "core.reshape"

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        counts = {static_size(source), static_size(self.type.shape)} - {None}
        self.require(len(counts) <= 1, "changes the number of elements")
        return self.type.shape


class Broadcast(Unary[Attrs]):
    name = "core.broadcast"

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        return broadcast_shape(source, self.type.shape)


class Transpose(Unary[Axes]):
    """Axis `i` of the result is axis `axes[i]` of the input."""

    name = "core.transpose"
    attrs_type = Axes

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        self.require(sorted(self.attrs.axes) == [*range(len(source))], "needs each axis once")
        return [source[axis] for axis in self.attrs.axes]


class Slice(Unary[Range]):
    """`input[start:stop:step]` along one axis, by Python's rules."""

    name = "core.slice"
    attrs_type = Range

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        axis = self.attrs.axis
        self.require(0 <= axis < min(len(source), self.type.rank), "has an axis out of range")
        return (*source[:axis], self.type.shape[axis], *source[axis + 1 :])


class Square(Unary[Attrs]):
    name = "core.square"


class Sqrt(Unary[Attrs]):
    name = "core.sqrt"


class Rsqrt(Unary[Attrs]):
    name = "core.rsqrt"


class Reduction(Unary[Axes]):
    """Reduced axes count from the front and stay in the result, with size 1."""

    attrs_type = Axes

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        axes = self.attrs.axes
        self.require(all(0 <= axis < len(source) for axis in axes), "has an axis out of range")
        return [1 if axis in axes else dim for axis, dim in enumerate(source)]


class Sum(Reduction):
    name = "core.sum"


class Mean(Reduction):
    name = "core.mean"


class Binary(Computation[Attrs]):
    """Elementwise, with NumPy's broadcasting."""

    arities = (2,)

    @property
    def lhs(self) -> SSAValue:
        return self.operands[0]

    @property
    def rhs(self) -> SSAValue:
        return self.operands[1]

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        lhs, rhs = type_of(self.lhs), type_of(self.rhs)
        same = lhs.dtype == rhs.dtype == self.type.dtype
        self.require(same, "needs one element type throughout; add a core.cast")
        return broadcast_shape(lhs.shape, rhs.shape), lhs.dtype


class Add(Binary):
    name = "core.add"


class Sub(Binary):
    name = "core.sub"


class Mul(Binary):
    name = "core.mul"


class Div(Binary):
    name = "core.div"


class Pow(Binary):
    name = "core.pow"


class Matmul(Computation[Scales]):
    """`alpha * (lhs @ rhs) + beta * addend`, with NumPy's batching. The addend is optional."""

    name = "core.matmul"
    attrs_type = Scales
    arities = (2, 3)

    @property
    def lhs(self) -> SSAValue:
        return self.operands[0]

    @property
    def rhs(self) -> SSAValue:
        return self.operands[1]

    @property
    def addend(self) -> SSAValue | None:
        return self.operands[2] if len(self.operands) == 3 else None

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        lhs, rhs = type_of(self.lhs), type_of(self.rhs)
        ranks_fit = lhs.rank >= 1 and rhs.rank >= 2
        self.require(ranks_fit, "needs at least a vector on the left and a matrix on the right")
        return matmul_shape(lhs.shape, rhs.shape), lhs.dtype


VIEWS = (Reshape, Broadcast, Transpose, Slice)

CORE = Dialect(
    "core",
    [
        *(Input, Output, Opaque, Constant, Size, Cast),
        *VIEWS,
        *(Square, Sqrt, Rsqrt, Sum, Mean, Add, Sub, Mul, Div, Pow, Matmul),
    ],
    [TensorType, UnknownType, LiteralAttr],
)
