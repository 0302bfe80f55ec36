"""The `core` dialect: the few tensor ops that patterns are written in, whatever the host.

Nothing promotes implicitly: both operands of a binary op have the result's element type.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def

from opgraft.ir.literals import LiteralAttr
from opgraft.ir.op import Attrs, AttrsT, Op
from opgraft.ir.types import TensorType, UnknownType, type_of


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


class Cast(Unary[Attrs]):
    name = "core.cast"


class Reshape(Unary[Attrs]):
    """The same elements in the same order, in the result's shape."""

    name = "core.reshape"


class Broadcast(Unary[Attrs]):
    name = "core.broadcast"


class Transpose(Unary[Axes]):
    """Axis `i` of the result is axis `axes[i]` of the input."""

    name = "core.transpose"
    attrs_type = Axes

    def verify_(self) -> None:
        super().verify_()
        every_axis = list(range(type_of(self.input).rank))
        self.require(sorted(self.attrs.axes) == every_axis, "needs each axis exactly once")


class Slice(Unary[Range]):
    """`input[start:stop:step]` along one axis, by Python's rules."""

    name = "core.slice"
    attrs_type = Range


class Square(Unary[Attrs]):
    name = "core.square"


class Sqrt(Unary[Attrs]):
    name = "core.sqrt"


class Rsqrt(Unary[Attrs]):
    name = "core.rsqrt"


class Reduction(Unary[Axes]):
    """Reduced axes count from the front and stay in the result, with size 1."""

    attrs_type = Axes

    def verify_(self) -> None:
        super().verify_()
        rank = type_of(self.input).rank
        self.require(all(0 <= axis < rank for axis in self.attrs.axes), "has an axis out of range")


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

    def verify_(self) -> None:
        super().verify_()
        same = type_of(self.lhs).dtype == type_of(self.rhs).dtype == self.type.dtype
        self.require(same, "needs one element type throughout; add a core.cast")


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

    def verify_(self) -> None:
        super().verify_()
        ranks_fit = type_of(self.lhs).rank >= 1 and type_of(self.rhs).rank >= 2
        self.require(ranks_fit, "needs at least a vector on the left and a matrix on the right")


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
