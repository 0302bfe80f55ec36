"""Makes Dynamo compile a graph again once a file that it was planned from has changed.

Inductor's cache is keyed by what the files hold. Dynamo's own, in memory, sees only their paths.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext

from opgraft.targets.catalog import own_files


class _Watched:
    def __init__(self, path: Path) -> None:
        self.path = str(path)
        self._stamp, self._content = self._stamp_now(), path.read_bytes()

    def is_unchanged(self, _frame: object) -> bool:
        """It runs in every call, so it reads the file only if its date or size has moved."""
        try:
            if (stamp := self._stamp_now()) != self._stamp:
                # An empty one is being written over.
                if Path(self.path).read_bytes() not in (self._content, b""):
                    return False
                self._stamp = stamp
        except OSError:
            pass  # A compiled graph outlives its files.
        return True

    def _stamp_now(self) -> tuple[int, int, int]:
        status = os.stat(self.path)  # noqa: PTH116 (pathlib doubles the time)
        return status.st_ino, status.st_mtime_ns, status.st_size


def guard_files(options: Mapping[str, Any]) -> None:
    """To be called before they are read for planning, so that no change falls in between."""
    if not (context := TracingContext.try_get()):
        return
    files, tuning = own_files(options.get("target", "host")), options.get("tuning")
    if isinstance(tuning, str | os.PathLike) and Path(tuning).expanduser().is_file():
        files.append(Path(tuning).expanduser().absolute())
    watched = [_Watched(file) for file in files]

    def files_are_unchanged(builder: Any, _guard: Any) -> None:
        for file in watched:
            cause = f"opgraft: {file.path} has changed"
            builder.guard_manager.root.add_lambda_guard(file.is_unchanged, [cause], None)

    if watched:
        guard = GlobalStateSource().make_guard(files_are_unchanged)
        context.guards_context.dynamo_guards.add(guard)
