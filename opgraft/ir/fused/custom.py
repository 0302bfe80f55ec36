"""The op of a pattern that a user has registered. Each such pattern is a subclass."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

from xdsl.ir import SSAValue

from opgraft.ir import core
from opgraft.ir.builder import CoreBuilder
from opgraft.ir.formula import Formula
from opgraft.ir.fused.base import FusedOp, Roles, SizeT
from opgraft.ir.op import Attrs
from opgraft.ir.types import Dim, KernelDType, Shape, TensorType, type_of


class Definition(NamedTuple):
    formula: Formula
    planner: Callable[..., Any]
    kernels: Mapping[str, Callable[..., object]]
    """By family."""
    version: str | None

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.formula, self.version)).encode()).hexdigest()[:16]


class CustomAttrs(Attrs, frozen=True):
    definition: str
    """Its digest. A saved program may meet another pattern of the same name."""
    operands: dict[str, tuple[int | None, ...]]
    """The shape that each was planned for. None is a dynamic size."""
    numbers: dict[str, float]
    dtype: KernelDType
    shape: tuple[int | tuple[int, int], ...]
    """Of the result. A dynamic size is given as the operand and the axis that have it too."""
    recomputes: bool = False


class CustomOp(FusedOp[CustomAttrs]):
    attrs_type = CustomAttrs
    definition: ClassVar[Definition]

    @staticmethod
    def operand_roles(attrs: CustomAttrs) -> Roles:
        return dict.fromkeys(attrs.operands, "activation")

    @classmethod
    def result_shapes(
        cls, attrs: CustomAttrs, shapes: Sequence[Sequence[SizeT]]
    ) -> dict[str, tuple[Sequence[SizeT], str]]:
        sizes = [cast(SizeT, n) if isinstance(n, int) else shapes[n[0]][n[1]] for n in attrs.shape]
        return {"out": (sizes, attrs.dtype)}

    @property
    def token_dims(self) -> Shape:
        return self.type.shape[:-1]

    @property
    def terms(self) -> Dim:
        with self.expanded() as (steps, _):
            sums = (step for step in steps if isinstance(step, core.Matmul | core.Reduction))
            lengths = [type_of(step.operands[0]).shape[-1] for step in sums]
        return sum(length for length in lengths if isinstance(length, int)) or 1

    def check_shapes(self, types: Mapping[str, TensorType]) -> None:
        is_same = self.attrs.definition == self.definition.digest
        self.require(is_same, "this call was made for another formula or version of it")
        for name, planned in self.attrs.operands.items():
            shape = types[name].shape
            pairs = zip(planned, shape, strict=False)
            fits = len(shape) == len(planned) and all(n in (None, size) for n, size in pairs)
            self.require(fits, f"{name} {types[name].text} was planned as {list(planned)}")

    def expand(self, build: CoreBuilder) -> Sequence[SSAValue]:
        result = self.definition.formula.build(build, {**self.named_operands, **self.attrs.numbers})
        return [build.cast(result, self.attrs.dtype)]

    def describe(self) -> str:
        tensors = (f"{name} {type_of(value).text}" for name, value in self.named_operands.items())
        numbers = (f"{name} {number:g}" for name, number in self.attrs.numbers.items())
        return ", ".join((*tensors, *numbers))
