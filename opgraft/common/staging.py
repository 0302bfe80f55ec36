"""The one way in which we write a file: beside its place, and then renamed into it.

So a failure loses nothing, and no output takes the place of an input.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

Inputs = Mapping[Path, str]
"""The files that a job reads, each with a clause that says what it is."""


@dataclass(frozen=True)
class Staging:
    folder: Path
    destination: Path
    inputs: Inputs

    def publish(self, files: Mapping[Path, Path]) -> None:
        """Renames each staged file, in order. None is renamed unless all may be."""
        for staged, place in files.items():
            require_writable(place, self.inputs)
            with errors_naming(self.destination):
                with staged.open("rb") as file:
                    os.fsync(file.fileno())
                if like := next(filter(Path.exists, (place, self.destination)), None):
                    shutil.copymode(like, staged)
        for staged, place in files.items():
            with errors_naming(place):
                staged.replace(place)


@contextlib.contextmanager
def staging_for(destination: Path, inputs: Inputs) -> Iterator[Staging]:
    """Entered before any long work, it shows whether we may write there."""
    require_writable(destination, inputs)
    with errors_naming(destination):
        folder = tempfile.TemporaryDirectory(prefix="opgraft-partial-", dir=destination.parent)
    with folder as name:
        yield Staging(Path(name), destination, inputs)


@contextlib.contextmanager
def staging_folder_for(destination: Path, source: Path, may_replace: bool) -> Iterator[Path]:
    """An empty folder, which takes the destination's place if all goes well."""
    if destination.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"cannot write {destination}: that would change {source}")
    is_free = not destination.exists() or (destination.is_dir() and not any(destination.iterdir()))
    if not (is_free or may_replace):
        raise FileExistsError(
            f"cannot write {destination}: it exists, and holds what would be lost"
        )
    place = destination.resolve()
    with errors_naming(destination):
        folder = tempfile.TemporaryDirectory(prefix="opgraft-partial-", dir=place.parent)
    with folder as name:
        (staged := Path(name, "folder")).mkdir()
        yield staged
        with errors_naming(destination):
            if not is_free:
                place.rename(Path(name, "replaced"))
            staged.replace(place)


def write_files(contents: Mapping[Path, bytes], inputs: Inputs) -> None:
    """They are of one folder."""
    with staging_for(next(iter(contents)), inputs) as staging:
        for place, content in contents.items():
            with errors_naming(place):
                (staging.folder / place.name).write_bytes(content)
        staging.publish({staging.folder / place.name: place for place in contents})


def require_writable(destination: Path, inputs: Inputs) -> None:
    if destination.is_dir():
        raise IsADirectoryError(f"cannot write {destination}: it is a folder")
    if not destination.exists():
        return
    for path, what in inputs.items():
        if path.exists() and path.samefile(destination):
            raise ValueError(f"cannot write {destination}: {what}")
    if not (destination.is_file() and os.access(destination, os.W_OK)):
        raise PermissionError(f"cannot write {destination}: it is read-only, or no plain file")


@contextlib.contextmanager
def errors_naming(destination: Path) -> Iterator[None]:
    """An error should speak of the destination, not of a temporary file."""
    try:
        yield
    except OSError as error:
        cause = "its folder does not exist" if not destination.parent.exists() else error.strerror
        raise type(error)(f"cannot write {destination}: {cause or error}") from None
