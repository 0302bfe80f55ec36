"""Wording for results, and warnings that are given once."""

from __future__ import annotations

import contextlib
import math
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import msgspec

_PREFIXES = dict(enumerate(("p", "n", "µ", "m", "", "k", "M", "G", "T", "P", "E"), start=-4))
_given: set[object] = set()
_heard: ContextVar[list[str]] = ContextVar("heard")


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value).decode())


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{plural * (count != 1)}"


def figure(number: float) -> str:
    """Three digits, with no exponent."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 1000 else f"{rounded:g}"


def scaled(number: float, unit: str) -> str:
    """`1.25 MB`."""
    rounded = float(f"{number:.3g}")
    power = math.floor(math.log10(rounded) / 3) if rounded else 0
    power = min(max(power, min(_PREFIXES)), max(_PREFIXES))
    return f"{figure(rounded / 1000**power)} {_PREFIXES[power]}{unit}"


def duration(ms: float) -> str:
    return scaled(ms / 1e3, "s")


def roughly(microseconds: float) -> str:
    """For an estimate, which is known to one digit at best."""
    if microseconds < 1:
        return "under 1 µs"
    return f"about {scaled(float(f'{microseconds:.1g}') / 1e6, 's')}"


def escaped(text: str) -> str:
    """A model's own names must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say_on_a_terminal(step: str) -> None:
    if sys.stderr.isatty():
        print(f"opgraft: {step}", file=sys.stderr, flush=True)


def warn_once(message: str, key: object = None) -> None:
    """Once for each `key`, which is by default the message."""
    _heard.get([]).append(message)
    if (key := key or message) not in _given:
        warnings.warn(f"opgraft: {message}", stacklevel=1)
        _given.add(key)


@contextlib.contextmanager
def overhearing() -> Iterator[list[str]]:
    """Collects this thread's warnings, also those that were given before."""
    token = _heard.set(messages := list[str]())
    try:
        yield messages
    finally:
        _heard.reset(token)


def warn_of_failure(error: Exception, consequence: str) -> None:
    """Once for each kind of error: its words often name a node or a file."""
    advice = 'Pass options={"strict": True} to raise instead.'
    cause = f"{type(error).__name__}: {error}"
    warn_once(f"failed, so {consequence}. {advice} The cause is {cause}", type(error))


def forget() -> None:
    _given.clear()
