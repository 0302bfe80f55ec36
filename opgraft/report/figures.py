"""What a report knows of a graph beyond its sites: its calls' figures, and its IR as text."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable
from typing import Literal, Self

import msgspec
from msgspec.structs import replace
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.printer import Printer

from opgraft.lowering.roofline import Roofline, floor_of

Phase = Literal["decode", "prompt", "tokens", "images", ""]
"""With `tokens` the graph does not show which of the first two it is."""
Change = Literal["accelerate", "cuda graphs", "16-bit weights", "static cache"]
"""What a user could do for more speed, in the order of the usual gain."""


class Traffic(msgspec.Struct, frozen=True):
    launches: int = 0
    bytes: int = 0
    """Read and written."""

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(sum(part.launches for part in parts), sum(part.bytes for part in parts))


class Work(msgspec.Struct, frozen=True):
    """Of a fused op as one kernel, which reads each operand once and writes each result once."""

    bytes: int
    operations: int
    suits_matrix_units: bool
    weights: int = 0
    """Those of the bytes that are read from weights."""

    @property
    def intensity(self) -> float:
        return self.operations / self.bytes if self.bytes else 0


class Call(msgspec.Struct, frozen=True):
    """A fused op. If it was left, `after` equals `before`."""

    pattern: str
    sites: tuple[int, ...]
    """Indices into the report's."""
    before: Traffic
    after: Traffic
    work: Work
    saved_us: float = 0
    """The planner's estimate for the whole call, if it grafted on one."""
    id: str = ""
    """What profiles call it. Layers that are alike share one."""


class Roof(msgspec.Struct, frozen=True):
    """A descriptor's peak rates, as far as it has them."""

    target: str
    bandwidth_gb_s: float | None
    matrix_tflops: float | None
    fp32_tflops: float | None

    def floor(self, work: Work) -> Roofline | None:
        rate = self.matrix_tflops if work.suits_matrix_units else self.fp32_tflops
        return floor_of(work.bytes, work.operations, self.bandwidth_gb_s, rate)


class Graph(msgspec.Struct, frozen=True, omit_defaults=True):
    roof: Roof
    calls: list[Call]
    traced_sizes: dict[str, int]
    """Of the dynamic dims that the figures depend on."""
    assumed_dims: list[str]
    """Those whose size is not known. Each counts as 1."""
    failures: list[str]
    """Why figures or IR are missing."""
    ir: bytes = b""
    """A packed `Listing`."""
    phase: Phase = ""
    tokens: int | None = None
    """Of all rows, in the layers that do most of the arithmetic. None if it is not known."""
    bytes_read: int = 0
    """The least that one run reads of the graph's weights, caches and other inputs."""
    changes: tuple[Change, ...] = ()

    def shifted(self, sites: int) -> Self:
        """For a report in which so many sites come before its own."""
        calls = [replace(c, sites=tuple(index + sites for index in c.sites)) for c in self.calls]
        return replace(self, calls=calls)

    def __repr__(self) -> str:
        return f"<Graph for {self.roof.target}, with {len(self.calls)} calls>"


class Listing(msgspec.Struct, frozen=True):
    before: list[str]
    after: list[str]
    """A line for each op."""
    replaced: list[list[int]]
    """For each of the graph's calls, its lines in `before`."""
    calls: list[int]
    """For each, its line in `after`."""

    def packed(self) -> bytes:
        """Reports are kept in memory and in Inductor's cache, and layers repeat."""
        return zlib.compress(msgspec.json.encode(self), level=1)

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        return msgspec.json.decode(zlib.decompress(packed), type=cls)


class IrPrinter:
    """Prints one module at several times. A value that stays keeps its name."""

    def __init__(self) -> None:
        self._printer = Printer()

    def lines(self, module: ModuleOp) -> list[str]:
        return [*map(self._line, module.ops)]

    def _line(self, op: Operation) -> str:
        self._printer.stream = stream = io.StringIO()
        self._printer.print_op(op)
        return stream.getvalue()
