"""The tuning file: for each exact problem on a target, the best kernel and whether it won."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from opgraft.ir.fused import FUSED_OPS
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.schedule import Schedule
from opgraft.lowering.descriptor import CpuTarget, GpuTarget, Target
from opgraft.lowering.problem import Operand, Problem
from opgraft.printing import as_json

Host = Literal["torch", "onnxruntime"]
Time = Annotated[float, msgspec.Meta(gt=0)]
_MOST_BYTES = 1 << 26
_EPSILON = "epsilon"
"""It is no part of a key. It costs no time, and with dynamic shapes it becomes an operand."""


class Key(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """All of a problem but its token count. It holds no name from the model."""

    target: str
    units: int
    """Its cores or compute units. The best tiles for one count can leave those of another idle."""
    host: Host
    pattern: str
    attrs: dict[str, Any]
    operands: dict[str, str]

    @property
    def text(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")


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
        if not places or (here := _place(target, node_by_node)) in places:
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
        return msgspec.json.decode(text, type=Tuning)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file}: not a valid tuning file: {error}") from None


def key_of(pattern: str, problem: Problem[Any], schedule: Schedule, target: Target) -> Key:
    """`schedule` is the rule's, which says how constants are stored."""
    attrs, storage = problem.attrs, {stored.operand: stored for stored in schedule.storage}
    weights = [names.weight for names in attrs.names] if isinstance(attrs, LinearAttrs) else []

    def describe(name: str, operand: Operand) -> str:
        stored, rank = storage.get(name), len(operand.shape)
        sizes = [str("?" if size is None else size) for size in operand.shape]
        axis = operand.contiguous_axis
        if name not in weights and not FUSED_OPS[pattern].strided:
            # These kernels fold the leading axes, so only their product matters.
            sizes = ["tokens"] * (rank > 1 or name == "x") + sizes[-1:]
        layout = "" if axis == rank - 1 or not rank else ", strided"
        if layout and axis is not None and len(sizes) == rank:
            layout = f", contiguous along axis {axis}"
        layout += ", packed" * bool(stored and stored.panels) + ", complex" * operand.is_complex
        return f"{(stored or operand).dtype}[{', '.join(sizes)}]{layout}"

    operands = {n: describe(n, o) for n, o in problem.operands.items() if not n.endswith(_EPSILON)}
    return Key(*_place(target, problem.node_by_node), pattern, _plain(attrs), operands)


def _place(target: Target, node_by_node: bool) -> tuple[str, int, Host]:
    units = target.limits.compute_units if isinstance(target, GpuTarget) else 1
    units = target.limits.cores if isinstance(target, CpuTarget) else units
    return target.name.lower(), units, "onnxruntime" if node_by_node else "torch"


def _plain(value: Any) -> Any:
    """One spelling for equal values. Without defaults, a key outlives the addition of a field."""
    if isinstance(value, msgspec.Struct):
        fields = (f for f in msgspec.structs.fields(value) if f.name != _EPSILON)
        pairs = ((field, getattr(value, field.name)) for field in fields)
        return {field.name: _plain(own) for field, own in pairs if own != field.default}
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
