"""A graph's IR as text, before and after the passes."""

from __future__ import annotations

import io
import zlib
from typing import Self

import msgspec
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.printer import Printer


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


class Lister:
    """Prints one module at several times. A value that stays keeps its name."""

    def __init__(self) -> None:
        self._printer = Printer()

    def lines(self, module: ModuleOp) -> list[str]:
        return [*map(self._line, module.ops)]

    def _line(self, op: Operation) -> str:
        self._printer.stream = stream = io.StringIO()
        self._printer.print_op(op)
        return stream.getvalue()
