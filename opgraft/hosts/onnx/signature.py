"""What a grafted node says about itself: enough to write its function body, and to build a kernel.

It holds no tile and no instruction set, so a file that was rewritten on one CPU runs on another.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any, Literal

import msgspec

from opgraft.ir.fused import FUSED_OPS, FusedOp
from opgraft.ir.fused.linear import with_panels
from opgraft.ir.schedule import Packing
from opgraft.ir.sizes import Polynomial, sum_of
from opgraft.ir.types import Dim, Shape, TensorType, type_of
from opgraft.ir.weights import Panels

DOMAIN = "opgraft"
DOMAIN_VERSION = 1
ATTRIBUTE = "spec"


class Operand(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[int | str, ...]
    """Before packing. Sizes of one name are equal, or broadcast. A size may be as in `d0 + d1`."""
    panels: Packing | None = None

    @property
    def dims(self) -> Shape:
        """As the node is given it."""
        if self.panels:
            return Panels.of(self.shape, self.panels).stored_shape
        return tuple(size if isinstance(size, int) else _parsed(size) for size in self.shape)


class Signature(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    pattern: str
    attrs: dict[str, Any]
    operands: tuple[Operand, ...]

    @classmethod
    def of(cls, op: FusedOp[Any]) -> Signature:
        assert op.schedule is not None
        storage = {stored.operand: stored for stored in op.schedule.storage}
        types = {name: type_of(value) for name, value in op.named_operands.items()}
        if op.checks_sizes:
            types = {name: _with_own_names(name, type_) for name, type_ in types.items()}
        # A model's own names stay out. Axes only ever meet when aligned from the last.
        axes = [pair for t in types.values() for pair in enumerate(t.shape, start=-t.rank)]
        given = {dim for _, dim in axes if isinstance(dim, str)}
        sums = {dim for _, dim in axes if isinstance(dim, Polynomial) and dim.names <= given}
        named = dict.fromkeys(p for p in axes if not isinstance(p[1], int) and p[1] not in sums)
        names = {pair: f"d{number}" for number, pair in enumerate(named)}
        firsts = {dim: name for (_, dim), name in reversed(names.items())}

        def size(axis: int, dim: Dim) -> int | str:
            if isinstance(dim, Polynomial) and dim in sums:
                return dim.text(lambda own: names.get((axis, own), firsts[own]))
            return dim if isinstance(dim, int) else names[axis, dim]

        def operand(name: str, type_: TensorType) -> Operand:
            shape = tuple(size(*pair) for pair in enumerate(type_.shape, start=-type_.rank))
            stored = storage.get(name)
            return Operand((stored or type_).dtype, shape, stored.panels if stored else None)

        operands = tuple(operand(name, type_) for name, type_ in types.items())
        return cls(1, op.pattern(), msgspec.to_builtins(op.attrs), operands)

    @classmethod
    def parse(cls, text: str) -> Signature:
        """Raises `ValueError` unless it describes a valid op."""
        try:
            signature = msgspec.json.decode(text, type=cls)
            if signature.pattern not in FUSED_OPS:
                raise ValueError(f"there is no pattern {signature.pattern!r}")
            signature.op()
        except msgspec.MsgspecError as error:
            raise ValueError(str(error)) from None
        return signature

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def op(self) -> FusedOp[Any]:
        """The op on operands of its own, with its weights in the formats that the file has."""
        kind = FUSED_OPS[self.pattern]
        attrs = msgspec.convert(self.attrs, kind.attrs_type)
        if attrs != with_panels(attrs, {}):
            raise ValueError("panels belong with the operands, not the attributes")
        named = zip(kind.operand_names(attrs), self.operands, strict=False)
        attrs = with_panels(attrs, {n: Panels.of(o.shape, o.panels) for n, o in named if o.panels})
        return kind.from_types(attrs, [TensorType.of(o.dims, o.dtype) for o in self.operands])


def op_type_for(pattern: str, text: str) -> str:
    """onnxruntime picks a kernel by this name alone, so it stands for the whole signature."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{FUSED_OPS[pattern].__name__}_{digest}"


def _with_own_names(operand: str, type_: TensorType) -> TensorType:
    return TensorType.of([n if isinstance(n, int) else operand for n in type_.shape], type_.dtype)


def _parsed(size: str) -> Any:
    products = ([int(f) if f.isdigit() else f for f in t.split(" * ")] for t in size.split(" + "))
    return sum_of(math.prod(map(Polynomial.of, factors)) for factors in products)
