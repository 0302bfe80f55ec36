"""Wording for results, and warnings that are given once."""

from __future__ import annotations

import warnings

import msgspec

_given: set[object] = set()


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value).decode())


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{plural * (count != 1)}"


def escaped(text: str) -> str:
    """A model's own names must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def warn_once(message: str, key: object = None) -> None:
    """Once for each `key`, which is by default the message."""
    if (key := key or message) not in _given:
        warnings.warn(f"opgraft: {message}", stacklevel=1)
        _given.add(key)


def warn_of_failure(error: Exception, consequence: str) -> None:
    """Once for each kind of error: its words often name a node or a file."""
    advice = 'Pass options={"strict": True} to raise instead.'
    cause = f"{type(error).__name__}: {error}"
    warn_once(f"failed, so {consequence}. {advice} The cause is {cause}", type(error))


def forget() -> None:
    _given.clear()
