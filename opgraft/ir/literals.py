"""Plain Python data as IR attributes, written `{axes = [2], layout = "out_in"}`."""

from __future__ import annotations

import functools
import re
from typing import Any, TypeVar

import msgspec
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

T = TypeVar("T")

_fields = functools.cache(msgspec.structs.fields)
"""Resolving the annotations is most of the time that printing takes."""


@irdl_attr_definition
class LiteralAttr(Data[Any]):
    """Holds a msgspec struct or a tuple. The op that carries it knows which."""

    name = "core.literal"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        parser.raise_error("write this op in its short form, as `opgraft opt` prints it")

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_literal(printer, self.data)


def print_literal(printer: Printer, value: object) -> None:
    def print_entry(entry: tuple[str, object]) -> None:
        printer.print_string(f"{entry[0]} = ")
        print_literal(printer, entry[1])

    match value:
        case msgspec.Struct():
            print_literal(printer, changed_fields(value))
        case dict(entries):
            with printer.in_braces():
                printer.print_list(entries.items(), print_entry)
        case str(text):
            printer.print_string_literal(text)
        case [*items]:
            with printer.in_square_brackets():
                printer.print_list(items, lambda item: print_literal(printer, item))
        case number:
            # MLIR's lexer needs a point before an exponent.
            printer.print_string(re.sub(r"^(-?\d+)e", r"\1.0e", repr(number).lower()))


def changed_fields(struct: msgspec.Struct) -> dict[str, object]:
    """Those that differ from their defaults, after its tag if it has one."""
    config = struct.__struct_config__
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    pairs = zip(_fields(type(struct)), msgspec.structs.astuple(struct), strict=True)
    return tag | {field.name: value for field, value in pairs if value != field.default}


def parse_literal(parser: AttrParser, kind: type[T]) -> T:
    """Read a literal as a `kind`. Where there is none, that is a struct with all its defaults."""
    start = parser.pos
    try:
        return msgspec.convert(_parse_builtins(parser), kind)
    except msgspec.ValidationError as error:
        parser.raise_error(str(error), start)


def _parse_builtins(parser: AttrParser) -> object:
    def parse_entry() -> tuple[str, object]:
        key = parser.parse_identifier(context_msg=" as an attribute name")
        parser.parse_punctuation("=")
        return key, _parse_builtins(parser)

    parse_list = parser.parse_optional_comma_separated_list
    for parse in (
        parser.parse_optional_boolean,
        parser.parse_optional_number,
        parser.parse_optional_str_literal,
        lambda: parse_list(parser.Delimiter.SQUARE, lambda: _parse_builtins(parser)),
    ):
        if (value := parse()) is not None:
            return value
    return dict(parse_list(parser.Delimiter.BRACES, parse_entry) or ())
