"""How a fused op runs: decided once by a planner, and only read afterwards."""

from __future__ import annotations

from typing import Any, Literal

import msgspec


class Variant(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One kernel with its tiling, for token counts up to `max_tokens` (None: any count)."""

    kernel: str
    tile: tuple[int, int]
    """The tokens and output channels that one workgroup, or one CPU task, computes."""
    params: dict[str, int]
    max_tokens: int | None = None
    approximation: str = ""
    """How its results differ from exact ones by more than rounding, if they do."""

    def grid(self, tokens: int, channels: int) -> int:
        """The number of tiles in an output."""
        return -(-tokens // self.tile[0]) * -(-channels // self.tile[1])

    def __str__(self) -> str:
        params = "".join(f", {name} {value}" for name, value in self.params.items())
        mark = f" (approximate: {self.approximation})" if self.approximation else ""
        return f"{self.kernel}, tile {self.tile[0]} x {self.tile[1]}{params}{mark}"


class Schedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Variants by rising token count. The real count picks one at run time."""

    kernels: Literal["cpu", "triton"]
    variants: tuple[Variant, ...]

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
    format: Literal[1] = 1
