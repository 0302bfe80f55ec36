"""Rewrites an ONNX file or an exported program. Only the host in question is imported."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from opgraft.options import Options, refuse_unless_for
from opgraft.report import Report
from opgraft.runtime.sources import is_program

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from opgraft.runtime.onnx.verify.feeds import Given

_File = str | os.PathLike[str]


@overload
def rewrite(source: _File, destination: _File, **options: Any) -> Report: ...
@overload
def rewrite(
    source: ExportedProgram, destination: _File | None = None, **options: Any
) -> ExportedProgram: ...
def rewrite(  # type: ignore[misc]
    source: _File | ExportedProgram,
    destination: _File | None = None,
    *,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: _File | None = None,
    standard_ops: bool = False,
    verify: bool = False,
    inputs: Given | Sequence[Given] = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    progress: Callable[[str], object] = lambda step: None,
) -> Report | ExportedProgram:
    """Writes the ONNX or .pt2 file `source` to `destination` with fused ops, and says why.

    For a `torch.export` program it returns a new one, and adds the report to `opgraft.reports()`.

    With `standard_ops` an ONNX file gets RMSNormalization and RotaryEmbedding, and nothing of ours.
    With `verify` a difference raises `opgraft.testing.NotEquivalent`, and a check that could not
    have shown one its subclass `CannotJudge`. An ONNX file is checked as `opgraft.testing.verify`
    does, with `inputs`, `dims` and `seed`; a program on its own example.
    A bad file or option raises `ValueError` or `OSError`, and leaves both files as they were.
    """
    given = {"target": target, "policy": policy, "disable": disable, "approximate": approximate}
    options = Options.parse({**given, "tuning": tuning, "verify": verify})
    is_file = isinstance(source, str | os.PathLike)
    if not is_file and not is_program(source):
        kind = type(source).__name__
        raise TypeError(f"rewrite takes a file's path or a torch.export program, not {kind}")
    if is_file and destination is None:
        raise ValueError("a file needs a destination")

    if not is_program(source):
        from opgraft.runtime.onnx import rewrite as onnx_files

        paths = Path(source), Path(destination)  # type: ignore[arg-type]
        return onnx_files.rewrite(*paths, options, standard_ops, inputs, dims or {}, seed, progress)

    from opgraft.runtime import programs

    refuse_unless_for("ONNX files", standard_ops=standard_ops, inputs=inputs, dims=dims, seed=seed)
    progress("rewriting the program")
    if destination is None:
        return programs.rewrite(source, options)[0]
    program, report = programs.rewrite_to(source, Path(destination), options)
    return report if is_file else program
