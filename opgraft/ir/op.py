"""What the ops of both dialects share: typed attributes, notes, and one way to write them.

    %mean = core.mean %squares {axes = [1]} : fp32[4, 1] host [["mean_3"]]

Attributes, in braces, are part of what an op computes. Notes, after the types, are not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import msgspec
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from opgraft.ir.literals import LiteralAttr, changed_fields, parse_literal, print_literal
from opgraft.ir.schedule import Schedule
from opgraft.ir.types import TensorType, UnknownType, type_of

HostIds = tuple[str, ...]
"""The host values that equal one IR value: none if a pass made it, several if one merged them."""
NoteT = TypeVar("NoteT")
_NOTE_KINDS: dict[str, type] = {}


class Attrs(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The attributes of an op that has none, and the base of all others."""


AttrsT = TypeVar("AttrsT", bound=Attrs)


class Remark(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A fused op has one for each site that it covers, a core op for each that it nearly was."""

    pattern: str
    reason: str = ""
    """Why the site is or is not scheduled, or which condition of the pattern failed."""
    at: str | None = None
    """The id of the host node whose module path and source line locate the site."""
    problem: str | None = None
    """The site's operands, in the user's terms. A near miss has none."""


class _Note(Generic[NoteT]):
    """A typed view of one of an op's discardable attributes."""

    def __init__(self, kind: type[NoteT]) -> None:
        self.kind = kind

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        _NOTE_KINDS[name] = self.kind

    def __get__(self, op: Operation | None, owner: type) -> NoteT | None:
        note = op.attributes.get(self.name) if op else None
        return note.data if isinstance(note, LiteralAttr) else None

    def __set__(self, op: Operation, note: NoteT | None) -> None:
        op.attributes.pop(self.name, None)
        if note is not None:
            op.attributes[self.name] = LiteralAttr(note)


class Op(Operation, Generic[AttrsT]):
    attrs_type: ClassVar[type[Attrs]] = Attrs
    traits = traits_def(Pure())

    host = _Note(tuple[HostIds, ...])
    """For each result, the host values that hold its elements, though maybe in another shape."""
    remarks = _Note(tuple[Remark, ...])
    schedule = _Note(Schedule)

    @classmethod
    def of(
        cls,
        operands: Sequence[SSAValue],
        result_types: Sequence[Attribute],
        attrs: AttrsT | None = None,
    ) -> Self:
        properties = {"attrs": LiteralAttr(attrs or cls.attrs_type())}
        return cls.create(operands=operands, result_types=result_types, properties=properties)

    @property
    def attrs(self) -> AttrsT:
        return cast(AttrsT, cast(LiteralAttr, self.properties["attrs"]).data)

    @property
    def result(self) -> OpResult:
        return self.results[0]

    @property
    def type(self) -> TensorType:
        return type_of(self.result)

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            raise VerifyException(f"{self.name}: {what}")

    def print(self, printer: Printer) -> None:
        def print_type(type_: Attribute) -> None:
            if isinstance(type_, TensorType):
                type_.print_bare(printer)
            else:
                printer.print_string("unknown")

        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_operand)
        if changed_fields(self.attrs):
            printer.print_string(" ")
            print_literal(printer, self.attrs)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, print_type)
        for name in filter(self.attributes.__contains__, _NOTE_KINDS):
            printer.print_string(f" {name} ")
            print_literal(printer, getattr(self, name))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_type() -> Attribute:
            unknown = parser.parse_optional_keyword("unknown")
            return UnknownType() if unknown else TensorType.parse_bare(parser)

        operands = parser.parse_optional_undelimited_comma_separated_list(
            parser.parse_optional_operand, parser.parse_operand
        )
        attrs: Any = parse_literal(parser, cls.attrs_type)
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parse_type)
        op = cls.of(operands or (), types, attrs)
        while name := parser.parse_optional_keyword_in(_NOTE_KINDS):
            setattr(op, name, parse_literal(parser, _NOTE_KINDS[name]))
        return op


def host_ids(value: SSAValue) -> HostIds:
    assert isinstance(value, OpResult)
    ids = cast(Op[Any], value.op).host
    return ids[value.index] if ids else ()


def add_host_ids(value: SSAValue, ids: HostIds) -> None:
    assert isinstance(value, OpResult)
    if ids:
        op = cast(Op[Any], value.op)
        op.host = tuple(host_ids(result) + ids * (result is value) for result in op.results)
