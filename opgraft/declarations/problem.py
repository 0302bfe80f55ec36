"""One fused op at its traced sizes, as planners and declarations see it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self

from opgraft.ir.fused.linear import with_panels
from opgraft.ir.host import Constant
from opgraft.ir.op import AttrsT
from opgraft.ir.schedule import Storage
from opgraft.ir.types import element_bytes
from opgraft.ir.weights import Panels


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...]
    """As it was traced. None is a size that depends on data."""
    static: bool
    contiguous_axis: int | None
    is_complex: bool = False
    """Whether it is a part of a complex tensor."""
    constant: Constant | None = None

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.dtype)


class Sizes(NamedTuple):
    """All that a call's launches follow from, whether it is planned or real."""

    attrs: Any
    shapes: Mapping[str, Sequence[int]]
    """Of the operands. `tokens` overrides the first one's token axes."""
    tokens: int

    @classmethod
    def of(cls, attrs: Any, tensors: Mapping[str, Any], tokens: int) -> Sizes:
        return cls(attrs, {name: tensor.shape for name, tensor in tensors.items()}, tokens)


@dataclass(frozen=True)
class Problem(Generic[AttrsT]):
    """Sizes only tune a schedule. It must be right at any others, too."""

    attrs: AttrsT
    operands: Mapping[str, Operand]
    tokens: int | None
    """As it was traced. None if it depends on data."""
    static_tokens: bool
    call_overhead_us: float
    stands_alone: bool
    """Whether the host could not have merged the op into a neighbour's kernel."""
    may_approximate: bool = True
    node_by_node: bool = False
    """Whether the host merges little, and cannot fall back on its own kernel at some sizes."""
    max_compute_units: int | None = None
    """The caller's cap on a persistent grid."""
    copies_to_update: bool = False
    framework: str = "torch"
    """What a reason calls the host."""

    @property
    def sizes(self) -> Sizes:
        """One that is not known counts as 1."""
        shapes = {name: [size or 1 for size in o.shape] for name, o in self.operands.items()}
        return Sizes(self.attrs, shapes, 1 if self.tokens is None else self.tokens)

    def at(self, tokens: int | None) -> Self:
        return replace(self, tokens=tokens) if tokens else self

    def stored_as(self, storage: Iterable[Storage]) -> Self:
        """With its constants in the types and formats that the host's file will keep them in."""
        operands, packed = dict(self.operands), {}
        for name, dtype, packing in ((s.operand, s.dtype, s.panels) for s in storage):
            operands[name] = operand = operands[name]._replace(dtype=dtype)
            if packing:
                packed[name] = Panels.of(operand.shape, packing)
                operands[name] = operand._replace(shape=packed[name].stored_shape)
        attrs = with_panels(self.attrs, packed) if packed else self.attrs
        return replace(self, attrs=attrs, operands=operands)


class CannotRun(Exception):
    """No kernel of the target runs the problem. The message says why, to the user."""
