"""What a grafted node says about itself: enough to write its function body, and to build a kernel.

It holds no tile and no instruction set, so a file that was rewritten on one CPU runs on another.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from xdsl.utils.exceptions import VerifyException

from opgraft.ir import core
from opgraft.ir.fused import FUSED_OPS, FusedOp
from opgraft.ir.schedule import Panels
from opgraft.ir.types import Dim, KernelDType, Shape, TensorType, as_kernel_dtype, type_of

DOMAIN = "opgraft"
DOMAIN_VERSION = 1
ATTRIBUTE = "spec"


class Operand(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    dtype: KernelDType
    shape: tuple[int | str, ...]
    """As the op sees it. Sizes of one name are equal, or broadcast."""
    panels: Panels | None = None

    @property
    def stored_shape(self) -> Shape:
        return self.panels.shape_for([*map(int, self.shape)]) if self.panels else self.shape


class Signature(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    pattern: str
    attrs: dict[str, Any]
    operands: tuple[Operand, ...]

    @classmethod
    def of(cls, op: FusedOp[Any]) -> Signature:
        assert op.schedule is not None
        storage = {stored.operand: stored for stored in op.schedule.storage}
        names: dict[tuple[str, int], str] = {}

        def operand(name: str, type_: TensorType) -> Operand:
            # A model's own names stay out. Axes only ever meet when aligned from the last.
            shape = tuple(
                names.setdefault((dim, axis), f"d{len(names)}") if isinstance(dim, str) else dim
                for axis, dim in enumerate(type_.shape, start=-type_.rank)
            )
            if stored := storage.get(name):
                return Operand(stored.dtype, shape, stored.panels)
            return Operand(as_kernel_dtype(type_.dtype), shape)

        operands = tuple(operand(name, type_of(value)) for name, value in op.named_operands.items())
        return cls(1, op.pattern(), msgspec.to_builtins(op.attrs), operands)

    @classmethod
    def parse(cls, text: str) -> Signature:
        """Raises `ValueError` unless it describes a valid op."""
        try:
            signature = msgspec.json.decode(text, type=cls)
            if signature.pattern not in FUSED_OPS:
                raise ValueError(f"there is no pattern {signature.pattern!r}")
            signature.op()
        except (msgspec.MsgspecError, VerifyException) as error:
            raise ValueError(str(error)) from None
        return signature

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def op(self, size: Callable[[Dim], Dim] = lambda dim: dim) -> FusedOp[Any]:
        """The op on operands of its own. `size` may put numbers in the place of names."""
        kind = FUSED_OPS[self.pattern]
        attrs = msgspec.convert(self.attrs, kind.attrs_type)
        types = [TensorType.of([*map(size, o.shape)], o.dtype) for o in self.operands]
        operands = [core.Input.of((), [type_]).result for type_ in types]
        kind.of(operands, (), attrs).check_operands()
        return kind.from_operands(attrs, operands)


def op_type_for(pattern: str, text: str) -> str:
    """onnxruntime picks a kernel by this name alone, so it stands for the whole signature."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{FUSED_OPS[pattern].__name__}_{digest}"
