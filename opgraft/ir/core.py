"""The `core` dialect: the few tensor ops that patterns are written in, whatever the host.

Nothing promotes implicitly: both operands of a binary op have the result's element type.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar, Literal

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def

from opgraft.ir.literals import LiteralAttr
from opgraft.ir.op import Attrs, AttrsT, Op
from opgraft.ir.quantisation import Scheme
from opgraft.ir.sizes import sum_of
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


class Axis(Attrs, frozen=True):
    axis: int


class Strides(Attrs, frozen=True):
    strides: tuple[int, ...]
    padding: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False


class Range(Attrs, frozen=True):
    axis: int
    start: int
    stop: int
    step: int = 1


class Scales(Attrs, frozen=True):
    alpha: float = 1.0
    beta: float = 1.0


class Place(Attrs, frozen=True):
    axis: int
    consecutive: bool = False
    """Whether one index stands for as many as are needed from it on."""
    by_row: bool = False
    """Whether the index has a first axis more, which runs along that of the tensor."""
    wraps: bool = True
    """Whether a negative index counts from the end. Otherwise it is an error."""


class Filling(Attrs, frozen=True):
    where: bool
    """What the mask holds at the places that are filled."""
    number: float | None = None
    """None is minus infinity."""


class Softmax(Attrs, frozen=True):
    scale: float
    empty_is_zero: bool = False
    """Whether a row whose scores are all minus infinity gives zeros. Otherwise it gives NaN."""
    nan_is_zero: bool = False
    """Whether any row that would be NaN gives zeros."""
    lowest_hides: bool = False
    """Whether the lowest finite bias stands for minus infinity, as in ONNX's `Attention`."""
    cap: float = 0.0
    """If any, a score becomes `cap * tanh(score / cap)` before its bias."""
    causal: Literal["first", "past", "length"] | None = None
    """The first query sees one key, or the past and one, or the last sees its row's length."""
    has_lengths: bool = False
    """Whether a last operand says how many keys each row of the batch has."""
    has_sinks: bool = False
    """Whether a last operand has one more score for each head, which weighs no value."""


Outside = Literal["nan", "zero", "clamp"]
"""What an id outside its table gives. With `nan`, a negative one first counts from the end."""


class Indexing(Attrs, frozen=True):
    outside: Outside = "nan"


class Count(Attrs, frozen=True):
    count: int


class Groups(Attrs, frozen=True):
    count: int
    number: float | None = None
    """None is minus infinity."""


class HostOpName(Attrs, frozen=True):
    op: str


class Given(Attrs, frozen=True):
    constant: bool = False
    """Whether the host knows it to be one. A torch graph does not tell its parameters apart."""


class Input(Op[Given]):
    """A value that the graph is given: an argument, a parameter or a stored constant."""

    name = "core.input"
    attrs_type = Given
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
    """Empty: one operand or more."""

    def verify_(self) -> None:
        count = len(self.operands)
        if not (count in self.arities if self.arities else count):
            self.require(False, f"takes {' or '.join(map(str, self.arities)) or 'some'} operands")
        self.require(len(self.results) == 1, "has one result")
        types = (*self.operand_types, *self.result_types)
        self.require(all(isinstance(t, TensorType) for t in types), "works on tensors")
        shape, dtype = self.expected_type()
        fits = len(shape) == self.type.rank and all(map(may_be_equal, shape, self.type.shape))
        if not fits or dtype != self.type.dtype:
            self.require(False, f"returns {TensorType.of(shape, dtype).text}")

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


class Reverse(Unary[Axes]):
    name = "core.reverse"
    attrs_type = Axes


class Prefix(Unary[Attrs]):
    """The start of its last axis, up to the size of that of the tensor which it is added to."""

    name = "core.prefix"

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        return (*source[:-1], *self.type.shape[-1:])


class NanToZero(Unary[Attrs]):
    name = "core.nan_to_zero"


class Parts(Unary[Attrs]):
    """The real and imaginary parts of a complex64 tensor, along a new last axis."""

    name = "core.parts"

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        return (*type_of(self.input).shape, 2), "fp32"


class Concat(Computation[Axis]):
    name = "core.concat"
    attrs_type = Axis
    arities = ()

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        axis, rank = self.attrs.axis, self.type.rank
        self.require(0 <= axis < rank, "has an axis out of range")
        parts = [type_of(part) for part in self.operands]
        alike = all((part.rank, part.dtype) == (rank, self.type.dtype) for part in parts)
        self.require(alike, "needs one rank and element type throughout")
        size = sum_of(part.shape[axis] for part in parts)
        return (*parts[0].shape[:axis], size, *parts[0].shape[axis + 1 :]), self.type.dtype


class Scatter(Computation[Range]):
    """The first operand, with a slice of it replaced by the second."""

    name = "core.scatter"
    attrs_type = Range
    arities = (2,)

    def expected_type(self: Scatter | Put) -> tuple[Sequence[Dim], str]:
        base = type_of(self.operands[0])
        self.require(0 <= self.attrs.axis < base.rank, "has an axis out of range")
        return base.shape, base.dtype


class Put(Computation[Place]):
    """The first operand, with the third written at the indices that the second holds."""

    name = "core.put"
    attrs_type = Place
    arities = (3,)
    expected_type = Scatter.expected_type


class Fill(Computation[Filling]):
    """The first operand, with a number in the places that the second, a mask, picks."""

    name = "core.fill"
    attrs_type = Filling
    arities = (2,)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        kept, mask = map(type_of, self.operands)
        return broadcast_shape(kept.shape, mask.shape), kept.dtype


class Comparison(Attrs, frozen=True):
    holds: Literal["gt", "ge", "lt", "le"]


class Select(Computation[Comparison]):
    """The third operand where the first compares so to the second, and elsewhere the fourth."""

    name = "core.select"
    attrs_type = Comparison
    arities = (4,)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        shapes = (type_of(operand).shape for operand in self.operands)
        return functools.reduce(broadcast_shape, shapes), type_of(self.operands[2]).dtype


class Attention(Computation[Softmax]):
    """`softmax(scale * query @ keys.T + bias) @ values`, in fp32. The bias is optional.

    Tensors are [batch, heads, tokens, channels]. Neighbouring query heads may share their keys.
    """

    name = "core.attention"
    attrs_type = Softmax
    arities = (3, 4, 5)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        query, keys, values = map(type_of, self.operands[:3])
        self.require(query.rank == keys.rank == values.rank == 4, "takes tensors of four axes")
        return (*query.shape[:-1], values.shape[-1]), query.dtype


class Elementwise(Unary[Attrs]):
    pass


class Neg(Elementwise):
    name = "core.neg"


class Square(Elementwise):
    name = "core.square"


class Sqrt(Elementwise):
    name = "core.sqrt"


class Rsqrt(Elementwise):
    name = "core.rsqrt"


class Exp(Elementwise):
    name = "core.exp"


class Tanh(Elementwise):
    name = "core.tanh"


class Erf(Elementwise):
    name = "core.erf"


class Sigmoid(Elementwise):
    name = "core.sigmoid"


class Abs(Elementwise):
    name = "core.abs"


class Log(Elementwise):
    name = "core.log"


class Sin(Elementwise):
    name = "core.sin"


class Cos(Elementwise):
    name = "core.cos"


class Variance(Unary[Attrs]):
    """`mean(square(x - mean(x)))` over the last axis, which stays with size 1."""

    name = "core.variance"

    def shape_from(self, source: Shape) -> Sequence[Dim]:
        return (*source[:-1], 1)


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


class Amax(Reduction):
    name = "core.amax"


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


class Max(Binary):
    """Like `Min`, it is NaN if either operand is."""

    name = "core.max"


class Min(Binary):
    name = "core.min"


class Conv(Computation[Strides]):
    """A convolution of x [batch, channels, ...] with a kernel of one pixel, and maybe a bias."""

    name = "core.conv"
    attrs_type = Strides
    arities = (2, 3)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        x, weight = (type_of(operand) for operand in self.operands[:2])
        fits = x.rank == weight.rank == self.type.rank == len(self.attrs.strides) + 2
        self.require(fits, "needs a stride for each axis after the batch and the channels")
        return (x.shape[0], *self.type.shape[1:]), x.dtype


class Dequantize(Computation[Scheme]):
    """A matrix [output channels, input channels], from the scheme's parts in order."""

    name = "core.dequantize"
    attrs_type = Scheme
    arities = ()

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        self.require(len(self.operands) == len(self.attrs.parts), "takes each part of its scheme")
        return self.attrs.matrix, self.type.dtype


class ScaleRows(Computation[Attrs]):
    """Each row of the first operand times an element of the second, with no rounding.

    So the factor may as well follow the matmul that reads this, as it does in `_scaled_mm`.
    """

    name = "core.scale_rows"
    arities = (2,)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        return type_of(self.operands[0]).shape, type_of(self.operands[0]).dtype


class DynamicQuantize(Unary[Attrs]):
    """Rounds to the nearest of 256 even steps, which span 0 and all of the tensor's values.

    It is ONNX's `DynamicQuantizeLinear`, with its codes turned back into numbers.
    """

    name = "core.dynamic_quantize"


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


class IndexedMatmul(Computation[Indexing]):
    """Each row [..., in] times the matrix of a stack [experts, in, out] that its id [...] names."""

    name = "core.indexed_matmul"
    attrs_type = Indexing
    arities = (3,)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        rows, stack, ids = map(type_of, self.operands)
        self.require(stack.rank == 3 and rows.rank == ids.rank + 1, "needs an id for each row")
        return (*ids.shape, stack.shape[-1]), rows.dtype


class Take(Computation[Indexing]):
    """`table[ids]`."""

    name = "core.take"
    attrs_type = Indexing
    arities = (2,)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        table, ids = map(type_of, self.operands)
        return (*ids.shape, *table.shape[1:]), table.dtype


class TopK(Unary[Count]):
    """Where the largest lie on the last axis, largest first. NaN wins, and then the lower index."""

    name = "core.top_k"
    attrs_type = Count

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        return (*type_of(self.input).shape[:-1], self.attrs.count), "int64"


class Gather(Computation[Attrs]):
    """The elements of the first operand at the second's indices, along the last axis."""

    name = "core.gather"
    arities = (2,)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        values, ids = map(type_of, self.operands)
        return ids.shape, values.dtype


class KeepGroups(Computation[Groups]):
    """Fills those equal groups of the last axis that the second operand does not list."""

    name = "core.keep_groups"
    attrs_type = Groups
    arities = (2,)

    def expected_type(self) -> tuple[Sequence[Dim], str]:
        return type_of(self.operands[0]).shape, type_of(self.operands[0]).dtype


VIEWS = (Reshape, Broadcast, Transpose, Slice)
ViewOrCast = Reshape | Cast | Transpose | Slice | Parts
"""What may stand between a host's tensor and a fused op's operand."""

CORE = Dialect(
    "core",
    [
        *(Input, Output, Opaque, Constant, Size, Cast),
        *VIEWS,
        *(Reverse, Prefix, NanToZero, Parts, Concat, Scatter, Put, Fill, Select),
        *(Neg, Square, Sqrt, Rsqrt, Exp, Tanh, Erf, Sigmoid, Abs, Log, Sin, Cos, Variance),
        *(Sum, Mean, Amax, Add, Sub, Mul, Div, Pow, Max, Min, Matmul, Conv, Attention),
        *(Dequantize, DynamicQuantize, ScaleRows, IndexedMatmul, Take, TopK, Gather, KeepGroups),
    ],
    [TensorType, UnknownType, LiteralAttr],
)
