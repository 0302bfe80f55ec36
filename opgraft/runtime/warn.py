"""Warnings that would otherwise repeat for each graph of a model."""

from __future__ import annotations

import warnings

_given: set[object] = set()


def warn_once(message: str) -> None:
    _warn(message, message)


def warn_of_failure(error: Exception, consequence: str) -> None:
    """Once for each kind of error: its words often name a node or a file."""
    advice = 'Pass options={"strict": True} to raise instead.'
    cause = f"{type(error).__name__}: {error}"
    _warn(type(error), f"failed, so {consequence}. {advice} The cause is {cause}")


def forget() -> None:
    _given.clear()


def _warn(key: object, message: str) -> None:
    if key not in _given:
        warnings.warn(f"opgraft: {message}", stacklevel=1)
        _given.add(key)
