"""What a fused op must state. Grafters and the runtime need no other knowledge of it."""

from __future__ import annotations

import contextlib
import hashlib
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar

import msgspec
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.op import AttrsT, Op, Remark
from opgraft.ir.schedule import Spec
from opgraft.ir.types import INDEX_DTYPES, KERNEL_DTYPES, Dim, Shape, TensorType, type_of

SizeT = TypeVar("SizeT")
Role = Literal["activation", "weight", "index", "state"]
"""A weight is the same for all tokens, an index holds integers, and a state is updated in place."""
Roles = Mapping[str, Role]


class FusedOp(Op[AttrsT]):
    """Its first operand is the activation, whose axes but `channel_axis` are the tokens."""

    also_counts_as: ClassVar[tuple[str, ...]] = ()
    channel_axis: ClassVar[int] = -1
    strided: ClassVar[bool] = False
    """Whether its kernels take each axis with its own stride, and write results in any order.

    The others see every tensor as a matrix, and write contiguous results.
    """
    updates: ClassVar[Mapping[str, str]] = {}
    """Results that are a state with a part replaced. They come last, as do those operands.

    Kernels write that part into the operand, and do not see the result.
    """

    checks_sizes: ClassVar[bool] = False
    """Whether its kernels take each dynamic size as it comes, and refuse those that do not fit."""

    @classmethod
    def pattern(cls) -> str:
        return cls.name.removeprefix("fused.")

    @classmethod
    def site_pattern(cls) -> str:
        """What reports and options call it."""
        return cls.pattern()

    @staticmethod
    @abstractmethod
    def operand_roles(attrs: AttrsT) -> Roles:
        """The operands that an op with these attributes takes, in order."""

    @classmethod
    def operand_names(cls, attrs: AttrsT) -> tuple[str, ...]:
        return tuple(cls.operand_roles(attrs))

    def is_strided(self, name: str) -> bool:
        """As `strided`, for one operand or result."""
        return self.strided

    def share_read(self, name: str, tokens: int) -> float:
        """The most of an operand that a call reads."""
        return 1

    @staticmethod
    def other_dtypes(attrs: AttrsT) -> Mapping[str, Collection[str]]:
        """For operands that are neither indices nor always floats."""
        return {}

    @classmethod
    @abstractmethod
    def result_shapes(
        cls, attrs: AttrsT, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        """Each result's shape and element type, by name.

        It moves and adds (`sum_of`) sizes and never compares them, so symbolic ones need no guard.
        """

    @abstractmethod
    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        """Raise `VerifyException` unless the operands fit together. Kernels rely on this."""

    @abstractmethod
    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        """The op's meaning, as `core` ops on its operands."""

    @contextlib.contextmanager
    def expanded(self) -> Iterator[tuple[list[Op[Any]], Sequence[SSAValue]]]:
        """Its steps and results. They are uses of its operands, so they are dropped afterwards."""
        steps: list[Any] = []
        try:
            yield steps, self.expand(CoreBuilder(steps.append))
        finally:
            while steps:
                steps.pop().erase()

    @abstractmethod
    def describe(self) -> str:
        """The problem in the user's terms, for the report."""

    def extras(self) -> str:
        """What else it computes, beyond its sites."""
        return ""

    def site_remarks(self) -> tuple[Remark, ...]:
        """One for each site that it covers. A new op has them without a place or a reason."""
        patterns = (self.site_pattern(), *self.also_counts_as)
        return self.remarks or tuple(Remark(name, problem=self.describe()) for name in patterns)

    @classmethod
    def from_operands(cls, attrs: AttrsT, operands: Sequence[SSAValue]) -> Self:
        results = cls.result_shapes(attrs, [type_of(operand).shape for operand in operands])
        return cls.of(operands, [TensorType.of(*result) for result in results.values()], attrs)

    @classmethod
    def from_types(cls, attrs: AttrsT, types: Sequence[TensorType]) -> Self:
        """On inputs of its own. Raises `ValueError` unless they fit it."""
        operands = [core.Input.of((), [type_]).result for type_ in types]
        try:
            cls.of(operands, (), attrs).check_operands()
        except VerifyException as error:
            raise ValueError(str(error)) from None
        return cls.from_operands(attrs, operands)

    @property
    def named_operands(self) -> dict[str, SSAValue]:
        return dict(zip(self.operand_names(self.attrs), self.operands, strict=True))

    @property
    def named_results(self) -> dict[str, SSAValue]:
        names = self.result_shapes(self.attrs, [type_of(value).shape for value in self.operands])
        return dict(zip(names, self.results, strict=True))

    @property
    def token_dims(self) -> Shape:
        shape, axis = type_of(self.operands[0]).shape, self.channel_axis
        return (*shape[:axis], *shape[axis:][1:])

    @property
    def sizes_from_values(self) -> Mapping[str, tuple[str, Dim]]:
        """Sizes of its results, each the larger of an int32 operand and another size."""
        return {}

    @property
    def terms(self) -> Dim:
        """How many signed products are summed into one element of a result."""
        return 1

    def spec(self, orders: Sequence[Sequence[int]] = (), fallback: bool = False) -> str:
        assert self.schedule is not None
        attrs = msgspec.to_builtins(self.attrs)
        spec = Spec(attrs, self.schedule, tuple(map(tuple, orders)), fallback)
        return msgspec.json.encode(spec).decode()

    @classmethod
    def call_id(cls, attrs: AttrsT, shapes: Sequence[Sequence[int]]) -> str:
        """Tells a profile's calls apart. It is the same in all layers, and at any token count."""
        roles = cls.operand_roles(attrs).values()
        weights = [[*shape] for shape, role in zip(shapes, roles, strict=True) if role == "weight"]
        stored = msgspec.convert(msgspec.to_builtins(attrs), cls.attrs_type)  # As a spec gives it.
        return hashlib.sha256(msgspec.json.encode([cls.name, stored, weights])).hexdigest()[:12]

    def require_no(self, fault: str | None) -> None:
        self.require(fault is None, str(fault))

    def check_operands(self) -> None:
        roles, others = self.operand_roles(self.attrs), self.other_dtypes(self.attrs)
        self.require(len(roles) == len(self.operands), f"takes the operands {', '.join(roles)}")
        types = {name: type_of(value) for name, value in self.named_operands.items()}
        for name, type_ in types.items():
            readable = others.get(name, INDEX_DTYPES if roles[name] == "index" else KERNEL_DTYPES)
            self.require(type_.dtype in readable, f"cannot read {name} as {type_.dtype}")
        self.check_shapes(types)

    def verify_(self) -> None:
        self.check_operands()
        results = self.result_shapes(self.attrs, [type_of(value).shape for value in self.operands])
        expected = tuple(TensorType.of(*result) for result in results.values())
        texts = ", ".join(type_.text for type_ in expected)
        self.require(tuple(self.result_types) == expected, f"returns {texts}")
