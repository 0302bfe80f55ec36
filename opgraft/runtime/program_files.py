"""Opens a saved `torch.export` program, or says in one line why it cannot be opened."""

from __future__ import annotations

import contextlib
import importlib
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram


def opened(source: Any) -> ExportedProgram:
    """`source` is a program already, or the path of one."""
    if isinstance(source, ExportedProgram):
        return source
    # A file names the classes of its outputs, and a command has no other way to import them.
    with contextlib.suppress(ImportError):
        importlib.import_module("transformers.modeling_outputs")
    causes: list[object] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """torch logs the real cause, and raises an error that points to the log."""
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return not record.exc_info

    log = logging.getLogger("torch.export")
    log.addFilter(keep_cause)
    try:
        with Path(source).open("rb") as file:
            return torch.export.load(file)
    except (RuntimeError, zipfile.BadZipFile) as error:
        raise ValueError(f"torch.export cannot load {source}: {[*causes, error][0]}") from None
    finally:
        log.removeFilter(keep_cause)


def files_of(source: Any) -> dict[Path, str]:
    is_file = not isinstance(source, ExportedProgram)
    return {Path(source).absolute(): "it is the model"} if is_file else {}
