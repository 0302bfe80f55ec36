"""The tuning file: for each exact problem on a target, the best kernel and whether it won."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from opgraft.common.messages import as_json
from opgraft.declarations.problem import Operand, Problem
from opgraft.ir.fused import FUSED_OPS
from opgraft.ir.fused.linear import LinearAttrs, with_panels
from opgraft.ir.literals import changed_fields
from opgraft.ir.schedule import Schedule
from opgraft.ir.types import ELEMENT_TYPES
from opgraft.ir.weights import Panels
from opgraft.targets.schema import CpuTarget, GpuTarget, Target

Host = Literal["torch", "onnxruntime"]
_EPSILON = "epsilon"
"""It is no part of a key. It costs no time, and with dynamic shapes it becomes an operand."""
_OPERAND = re.compile(
    rf"({'|'.join(ELEMENT_TYPES)})\[((\d+|\?|tokens)(, (?!])|(?=])))*]"
    r"(, strided|, contiguous along axis \d+)?(, packed)?(, complex)?"
)
Time = Annotated[float, msgspec.Meta(gt=0)]
_MOST_BYTES = 1 << 26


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


def key_of(pattern: str, problem: Problem[Any], schedule: Schedule, target: Target) -> Key:
    """`schedule` is the rule's, which says how constants are stored."""
    problem, attrs = problem.stored_as(schedule.storage), with_panels(problem.attrs, {})
    layers = problem.attrs.layers if isinstance(attrs, LinearAttrs) else ()
    names = attrs.names if isinstance(attrs, LinearAttrs) else ()
    formats = {n: layer.format for layer, own in zip(layers, names, strict=True) for n in own.parts}

    def describe(name: str, operand: Operand) -> str:
        packed = isinstance(format_ := formats.get(name), Panels)
        shape = format_.matrix if isinstance(format_, Panels) else operand.shape
        sizes, rank = [str("?" if size is None else size) for size in shape], len(shape)
        axis = rank - 1 if packed else operand.contiguous_axis
        if not format_ and not FUSED_OPS[pattern].strided:
            # These kernels fold the leading axes, so only their product matters.
            sizes = ["tokens"] * (rank > 1 or name == "x") + sizes[-1:]
        layout = "" if axis == rank - 1 or not rank else ", strided"
        if layout and axis is not None and len(sizes) == rank:
            layout = f", contiguous along axis {axis}"
        layout += ", packed" * packed + ", complex" * operand.is_complex
        return f"{operand.dtype}[{', '.join(sizes)}]{layout}"

    operands = {n: describe(n, o) for n, o in problem.operands.items() if not n.endswith(_EPSILON)}
    return Key(*place_of(target, problem.node_by_node), pattern, _plain(attrs), operands)


def as_written(key: Key) -> Key:
    """As `key_of` spells it. Raises `ValueError` for one that no site could ever have."""
    pattern = key.pattern.strip().lower()
    if pattern not in FUSED_OPS:
        raise ValueError(f"there is no pattern {key.pattern!r}: use one of {', '.join(FUSED_OPS)}")
    kind, operands = FUSED_OPS[pattern], {}
    attrs = msgspec.json.decode(msgspec.json.encode(key.attrs).lower(), type=kind.attrs_type)
    for name, text in key.operands.items():
        tight = re.sub(r" ?([][,]) ?", r"\1", " ".join(text.lower().split()))
        operands[name.lower()] = spelled = tight.replace(",", ", ")
        if not _OPERAND.fullmatch(spelled):
            raise ValueError(f"the operand {name!r} is {text!r}: write it as in bf16[tokens, 64]")
    names = [name for name in kind.operand_names(attrs) if not name.endswith(_EPSILON)]
    if set(operands) != set(names):
        raise ValueError(f"this {pattern} takes {', '.join(names)}, not {', '.join(operands)}")
    target = key.target.strip().lower()
    return replace(key, target=target, pattern=pattern, attrs=_plain(attrs), operands=operands)


def place_of(target: Target, node_by_node: bool) -> tuple[str, int, Host]:
    units = target.limits.compute_units if isinstance(target, GpuTarget) else 1
    units = target.limits.cores if isinstance(target, CpuTarget) else units
    return target.name.lower(), units, "onnxruntime" if node_by_node else "torch"


def _plain(value: Any) -> Any:
    """One spelling for equal values. Without defaults, a key outlives the addition of a field."""
    if isinstance(value, msgspec.Struct):
        fields = changed_fields(value)
        return {name: _plain(own) for name, own in fields.items() if name != _EPSILON}
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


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
