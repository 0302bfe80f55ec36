"""How results are put into words."""

from __future__ import annotations

import msgspec


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value).decode())


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{plural * (count != 1)}"


def escaped(text: str) -> str:
    """A model's own names must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
