"""Adds entries to a tuning file. It is whole at every moment, and keeps what others have added."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from opgraft.lowering.tuning.table import Entry, Tuning, load_tuning
from opgraft.runtime.cpp_build import cache_folder, writing_to_cache
from opgraft.staging import staging_for, write_files


def check_writable(path: Path) -> None:
    """Before any long work. Only a tuning file is ever replaced, so no model or data can be."""
    with staging_for(path, {}), _locked(path):
        _stored(path)


def add_entries(path: Path, entries: Iterable[Entry]) -> None:
    with _locked(path):
        write_files({path.resolve(): _stored(path).with_entries(entries).to_json().encode()}, {})


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """In the cache, so that no lock file is left in the user's repository."""
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    with writing_to_cache():
        lock = filelock.FileLock(cache_folder() / "locks" / name)
        held = lock.acquire()
    with held:
        yield


def _stored(path: Path) -> Tuning:
    return load_tuning(path) if path.exists() and path.stat().st_size else Tuning()
