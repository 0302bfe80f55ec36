"""Adds entries to a tuning file. It is whole at every moment, and keeps what others have added."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

import filelock

from opgraft.lowering.tuning.table import Entry, Tuning, load_tuning
from opgraft.runtime.cpp_build import cache_folder
from opgraft.staging import staging_folder


def check_writable(path: Path) -> None:
    """Before any long work. A file that is not a tuning file is never written over."""
    with staging_folder(path):
        _stored(path)


def add_entries(path: Path, entries: Iterable[Entry]) -> None:
    path = path.resolve()
    # In the cache, so that no lock file is left in the user's repository.
    lock = cache_folder() / "locks" / hashlib.sha256(bytes(path)).hexdigest()[:32]
    with filelock.FileLock(lock), staging_folder(path) as staging:
        staged = staging / "tuning"
        staged.write_text(_stored(path).with_entries(entries).to_json(), encoding="utf-8")
        if path.exists():
            shutil.copymode(path, staged)
        staged.replace(path)


def _stored(path: Path) -> Tuning:
    return load_tuning(path) if path.exists() and path.stat().st_size else Tuning()
