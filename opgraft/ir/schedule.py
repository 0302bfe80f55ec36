"""How a fused op runs: decided once by a planner, and only read afterwards."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from opgraft.ir.types import KernelDType

QUAD, QUAD_BYTES = 4, 16
"""The channels that a WGSL thread takes at once, and their size as fp32."""

UNTILED = (0, 0)
"""The tile of a user's kernel, which divides its work as it likes."""


Family = Literal["cpu", "triton", "wgsl", "mlir"]


class Variant(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A declared kernel as it is stored, for token counts up to `max_tokens` (None: any count)."""

    kernel: str
    tile: tuple[int, int]
    params: dict[str, int]
    max_tokens: int | None = None
    approximation: str = ""
    """How its results differ from exact ones by more than rounding, if they do."""

    def __str__(self) -> str:
        params = "".join(f", {name} {value}" for name, value in self.params.items())
        mark = f" (approximate: {self.approximation})" if self.approximation else ""
        tile = "" if self.tile == UNTILED else f", tile {self.tile[0]} x {self.tile[1]}"
        return f"{self.kernel}{tile}{params}{mark}"


class Packing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Asks for a dense weight to be stored as panels."""

    axis: Literal[0, 1]
    """That of the output channels, before packing."""
    width: Literal[32] = 32


class Storage(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a constant operand is to be kept in the host's file. It loses no bit."""

    operand: str
    dtype: KernelDType
    panels: Packing | None = None

    def __str__(self) -> str:
        layout = f"in panels of {self.panels.width} channels" if self.panels else "unpacked"
        return f"{self.dtype}, {layout}"


class Schedule(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Variants by rising token count. The real count picks one at run time."""

    kernels: Literal[Family, "host"]
    """`host`: the op becomes a fused op of the host's own, and has no variant."""
    variants: tuple[Variant, ...]
    storage: tuple[Storage, ...] = ()

    def variant_for(self, tokens: int) -> Variant:
        """Every variant is right at any count, so the last one also takes those past its range."""
        fitting = (v for v in self.variants if v.max_tokens is None or tokens <= v.max_tokens)
        return next(fitting, self.variants[-1])


class Spec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """All that a launch needs beside its operands.

    It travels as JSON inside compiled graphs, which outlive the process that planned them, so it
    never refers to anything held in memory.
    """

    attrs: dict[str, Any]
    schedule: Schedule
    orders: tuple[tuple[int, ...], ...] = ()
    """For each result, its axes in memory, outermost first. None given: all are contiguous."""
    fallback: bool = False
    """Whether the op's expansion runs, with a warning, if its kernel cannot be built."""
    format: Literal[1] = 1
