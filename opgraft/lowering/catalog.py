"""Reads descriptors: the built-in ones by name, and a user's own by path."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from opgraft.lowering.descriptor import CpuTarget, GpuTarget, Target

TargetT = TypeVar("TargetT", CpuTarget, GpuTarget)

_BUILT_IN = Path(__file__).parent / "targets"


def built_in_names() -> list[str]:
    return sorted(file.stem for file in _BUILT_IN.glob("*.toml"))


def load_target(name_or_path: str | Path) -> Target:
    file = _find(str(name_or_path), Path())
    try:
        target: Target = msgspec.convert(_read(file, ()), Target)
    except msgspec.ValidationError as error:
        raise ValueError(f"{file}: {error}") from None
    return target


def closest(kind: type[TargetT], reported: Collection[str]) -> TargetT:
    """The built-in one for a device. A generic descriptor asks for nothing, so one always fits."""
    targets = [target for target in map(load_target, built_in_names()) if isinstance(target, kind)]
    fitting = [target for target in targets if set(target.detect) <= set(reported)]
    return max(fitting, key=lambda target: len(target.detect))


def _find(name: str, folder: Path) -> Path:
    if name.lower() in built_in_names():
        return _BUILT_IN / f"{name.lower()}.toml"
    if name.lower() == "host":
        raise ValueError("`host` is detected from a graph's tensors, and there are none here")
    file = folder / Path(name).expanduser()
    if not file.is_file():
        valid = ", ".join(["host", *built_in_names()])
        raise ValueError(f"unknown target {name!r}: use one of {valid}, or the path of a TOML file")
    return file.resolve()


def _read(file: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """The file's fields over those of the descriptor that it extends."""
    if file in extended_by:
        raise ValueError(f"{file}: `extends` leads back to this file")
    try:
        fields: dict[str, Any] = msgspec.toml.decode(file.read_text(encoding="utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file}: not a TOML file in UTF-8: {error}") from None
    if fields.get("format") != 1:
        raise ValueError(f"{file}: this release reads descriptors that say `format = 1`")
    parent = fields.pop("extends", None)
    base = _read(_find(str(parent), file.parent), (*extended_by, file)) if parent else {}
    return _merged({**base, "name": file.stem, "detect": []}, fields)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    tables = [key for key in changes if all(isinstance(d.get(key), dict) for d in (base, changes))]
    return base | changes | {key: _merged(base[key], changes[key]) for key in tables}
