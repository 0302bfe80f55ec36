"""Reads descriptors: the built-in ones by name, and a user's own by path."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from opgraft.targets.schema import CpuTarget, GpuTarget, Target, VulkanTarget

_TargetT = TypeVar("_TargetT", CpuTarget, GpuTarget, VulkanTarget)
_Files = dict[Path, dict[str, Any]]

_DETECTED = ("host", "vulkan")
"""These names stand for a device of this machine."""

_BUILT_IN = Path(__file__).parent / "builtin"
_NOT_INHERITED = ("name", "description", "tested")
_MOST_BYTES = 1 << 20


def built_in_names() -> list[str]:
    return sorted(file.stem for file in _BUILT_IN.glob("*.toml"))


def load_target(name_or_path: str | Path) -> Target:
    file = _find(str(name_or_path), Path())
    return _built_in(file) if file.parent == _BUILT_IN else _checked(_lineage(file))


def own_files(name_or_path: str | Path) -> list[Path]:
    """The user's files that a target is read from."""
    if str(name_or_path).lower() in _DETECTED:
        return []
    files = _lineage(_find(str(name_or_path), Path()))
    return [file for file in files if file.parent != _BUILT_IN]


def as_toml(target: Target) -> str:
    """Every field, in a file that extends no other."""
    fields = msgspec.to_builtins(target)
    kept = {key: value for key, value in fields.items() if key not in _NOT_INHERITED}
    return msgspec.toml.encode({"format": target.format, **kept}).decode()


def built_in_targets(kind: type[_TargetT]) -> list[_TargetT]:
    return [target for target in map(load_target, built_in_names()) if isinstance(target, kind)]


def closest(kind: type[_TargetT], reported: Collection[str]) -> _TargetT:
    """The built-in one for a device. A generic descriptor asks for nothing, so one always fits."""
    fitting = [target for target in built_in_targets(kind) if set(target.detect) <= set(reported)]
    return max(fitting, key=lambda target: len(target.detect))


@functools.cache
def _built_in(file: Path) -> Target:
    return _checked(_lineage(file))


def _find(name: str, folder: Path) -> Path:
    if name.lower() in built_in_names():
        return _BUILT_IN / f"{name.lower()}.toml"
    if name.lower() == "host":
        raise ValueError("`host` is detected from a graph's tensors, and there are none here")
    if name.lower() == "vulkan":
        raise ValueError("`vulkan` is detected from an adapter: name a built-in descriptor instead")
    file = folder / Path(name).expanduser()
    if not file.is_file():
        valid = ", ".join([*_DETECTED, *built_in_names()])
        raise ValueError(f"unknown target {name!r}: use one of {valid}, or the path of a TOML file")
    return file.absolute()


def _lineage(file: Path) -> _Files:
    """The fields of the file, and then of each that it extends."""
    files = {file: _read(file)}
    while (parent := files[file].pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise ValueError(f"{file}: `extends` is {parent!r}, and must be one name or path")
        try:
            extended = _find(parent, file.resolve().parent)
        except ValueError as error:
            raise ValueError(f"{file}: `extends`: {error}") from None
        if any(map(extended.samefile, files)):
            raise ValueError(f"{extended}: `extends` leads back to this file")
        file, files[extended] = extended, _read(extended)
    return files


def _read(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{file}: it is above 1 MiB, which no descriptor is")
    try:
        fields: dict[str, Any] = msgspec.toml.decode(file.read_text(encoding="utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file}: not a TOML file in UTF-8: {error}") from None
    if fields.get("format") != 1:
        raise ValueError(f"{file}: this release reads descriptors that say `format = 1`")
    return {"name": file.stem, **fields}


def _checked(files: _Files) -> Target:
    paths, layers = list(files), list(files.values())
    if not isinstance(result := _converted(layers), str):
        return result
    # A fault that an extended file has on its own is to be mended there.
    sharing = [path for index, path in enumerate(paths) if _converted(layers[index:]) == result]
    raise ValueError(f"{paths[0] if 'missing' in result else sharing[-1]}: {result}")


def _converted(layers: Sequence[dict[str, Any]]) -> Target | str:
    """The descriptor, or what is wrong with it."""
    fields: dict[str, Any] = {}
    for layer in reversed(layers):
        fields = _merged({k: v for k, v in fields.items() if k not in _NOT_INHERITED}, layer)
    if "kernels" not in fields:
        given = ", ".join(f"`{key}`" for key in layers[0] if key != "name")
        return f"`extends` or `kernels` is missing: it has {given}"
    try:
        target: Target = msgspec.convert(fields, Target)
    except msgspec.ValidationError as error:
        return str(error)
    return target


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    tables = [key for key in changes if all(isinstance(d.get(key), dict) for d in (base, changes))]
    merged = base | changes | {key: _merged(base[key], changes[key]) for key in tables}
    # TOML has no null, so `false` takes an inherited table away.
    dropped = [key for key in changes if changes[key] is False and isinstance(base.get(key), dict)]
    return {key: value for key, value in merged.items() if key not in dropped}
