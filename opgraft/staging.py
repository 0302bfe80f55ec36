"""A file is written beside its place and then renamed, so that a failure loses nothing."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staging_folder(destination: Path) -> Iterator[Path]:
    """Beside the destination. Entered before any long work, it shows whether we may write there."""
    if destination.is_dir():
        raise IsADirectoryError(f"cannot write {destination}: it is a folder")
    if destination.exists() and not (destination.is_file() and os.access(destination, os.W_OK)):
        raise PermissionError(f"cannot write {destination}: it is read-only, or no plain file")
    with errors_naming(destination):
        folder = tempfile.TemporaryDirectory(prefix="opgraft-partial-", dir=destination.parent)
    with folder as name:
        yield Path(name)


@contextlib.contextmanager
def errors_naming(destination: Path) -> Iterator[None]:
    """An error should speak of the destination, not of a temporary file."""
    try:
        yield
    except OSError as error:
        cause = "its folder does not exist" if not destination.parent.exists() else error.strerror
        raise type(error)(f"cannot write {destination}: {cause or error}") from None
