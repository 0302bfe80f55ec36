"""The tuning file: for each exact problem on a target, the best kernel and whether it won."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from opgraft.common.messages import as_json
from opgraft.lowering.tuning.key import Key, as_written, place_of
from opgraft.targets.schema import Target

Time = Annotated[float, msgspec.Meta(gt=0)]
_MOST_BYTES = 1 << 26


class Choice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Only what was searched. The rest of a variant still follows the descriptor."""

    kernel: str
    knobs: dict[str, int]

    def __str__(self) -> str:
        return ", ".join([self.kernel, *(f"{name} {value}" for name, value in self.knobs.items())])


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    problem: Key
    tokens: Annotated[int, msgspec.Meta(ge=1)]
    faster: Literal["opgraft", "original"]
    choice: Choice
    tuned_us: Time
    untuned_us: Time
    original_us: Time | None
    """None if the host cannot run the original."""
    device: str
    """Where it was timed. Only people read this."""


class Tuning(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    format: Literal[1] = 1
    entries: tuple[Entry, ...] = ()

    def of(self, key: Key) -> dict[int, Entry]:
        """By token count."""
        return self._index.get(key.text, {})

    def with_entries(self, entries: Iterable[Entry]) -> Tuning:
        """They replace those for the same problem. Sorted, a file makes small diffs."""
        unique = {(e.problem.text, e.tokens): e for e in (*self.entries, *entries)}
        return Tuning(entries=tuple(unique[key] for key in sorted(unique)))

    def notes(self, target: Target, node_by_node: bool = False) -> list[str]:
        """Says so if all entries are from elsewhere."""
        places = sorted({(e.problem.target, e.problem.units, e.problem.host) for e in self.entries})
        if not places or (here := place_of(target, node_by_node)) in places:
            return []
        own, *others = ("{} (units: {}) under {}".format(*place) for place in (here, *places))
        return [f"The tuning file is not used: this is {own}, and it is for {'; '.join(others)}."]

    def to_json(self) -> str:
        return as_json(self) + "\n"

    @functools.cached_property
    def _index(self) -> dict[bytes, dict[int, Entry]]:
        index: dict[bytes, dict[int, Entry]] = {}
        for entry in self.entries:
            index.setdefault(entry.problem.text, {})[entry.tokens] = entry
        return index


class _Versioned(msgspec.Struct):
    format: Any = None


def load_tuning(path: str | os.PathLike[str]) -> Tuning:
    file = Path(path).expanduser()
    if not file.is_file():
        raise ValueError(f"{file}: there is no such tuning file")
    if file.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{file}: it is above 64 MiB, which no tuning file is")
    try:
        text = file.read_text(encoding="utf-8-sig")
        if msgspec.json.decode(text, type=_Versioned).format != 1:
            raise ValueError(f'{file}: this release reads tuning files that say "format": 1')
        entries = list(msgspec.json.decode(text, type=Tuning).entries)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file}: not a valid tuning file: {error}") from None
    for index, entry in enumerate(entries):
        try:
            entries[index] = replace(entry, problem=as_written(entry.problem))
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{file}: not a valid tuning file: entry {index}: {error}") from None
    return Tuning(entries=tuple(entries))
