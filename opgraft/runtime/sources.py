"""Tells the kinds of model apart without importing any host."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def is_program(model: object) -> bool:
    """Whether it is a `torch.export` program, or the path of a saved one."""
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() == ".pt2"
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(model, export.ExportedProgram)
