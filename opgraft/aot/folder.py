"""The folder that `emit` writes, and its manifest. Only files of an earlier run are replaced."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from opgraft.common.messages import as_json
from opgraft.common.staging import require_writable, write_files
from opgraft.report import Report

_MANIFEST = "launch.json"


class Site(msgspec.Struct, frozen=True):
    location: str
    tensors: dict[str, str]
    """What each of the kernel's tensors is in the model."""


class Kernel(msgspec.Struct, frozen=True):
    """It serves each grafted call that has its operands and schedule."""

    name: str
    pattern: str
    problem: str
    attrs: dict[str, Any]
    sites: list[Site]
    schedule: dict[str, Any]
    tensors: dict[str, dict[str, Any]]
    """The operands, and then the results."""
    launches: list[dict[str, Any]]
    """In order."""


class Emitted(msgspec.Struct, frozen=True):
    """What `launch.json` holds."""

    target: str
    files: list[str]
    kernels: list[Kernel]
    report: Report
    format: Literal[1] = 1

    def to_json(self) -> str:
        return as_json(msgspec.structs.replace(self, report=self.report.without_ir()))

    def __str__(self) -> str:
        return f"{self.report}\n\nwrote {', '.join([*self.files, _MANIFEST])}"


class _Earlier(msgspec.Struct):
    format: Literal[1]
    files: list[str]


class Folder:
    def __init__(self, path: Path) -> None:
        """Made before any long work, it shows whether the folder can be used."""
        self.path, self._replaceable = path.expanduser(), set[str]()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"cannot write into {path}: it is not a folder")
        if (manifest := self.path / _MANIFEST).exists():
            try:
                earlier = msgspec.json.decode(manifest.read_bytes(), type=_Earlier)
            except msgspec.DecodeError:
                raise FileExistsError(f"{manifest} is not ours: choose another folder") from None
            self._replaceable = {_MANIFEST, *earlier.files}

    def write(self, files: Mapping[str, bytes], kernels: list[Kernel], report: Report) -> Emitted:
        emitted = Emitted(report.target, list(files), kernels, report)
        files = {_MANIFEST: f"{emitted.to_json()}\n".encode(), **files}
        self.path.mkdir(parents=True, exist_ok=True)
        present = {file.name for file in self.path.iterdir()}
        if foreign := sorted(present.intersection(files) - self._replaceable):
            raise FileExistsError(f"{self.path / foreign[0]} is not ours: choose another folder")
        outdated = [self.path / name for name in present & self._replaceable - files.keys()]
        for path in outdated:
            require_writable(path, report.files)
        write_files({self.path / name: content for name, content in files.items()}, report.files)
        for path in outdated:
            path.unlink()
        return emitted
