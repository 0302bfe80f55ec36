"""Checks that a grafted model computes what the original does."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opgraft.api import is_program, options_among
from opgraft.common.staging import Inputs, write_files
from opgraft.pipeline.options import refuse_unless_for
from opgraft.report import Report
from opgraft.verify.verdict import (
    CannotJudge,
    Expectation,
    NotEquivalent,
    Verdict,
    WrongSite,
    warn_of,
)

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from opgraft.verify.onnx.feeds import Given

__all__ = ["CannotJudge", "NotEquivalent", "Verdict", "assert_equivalent", "verify"]

_File = str | os.PathLike[str]


def assert_equivalent(
    model: Callable[..., Any] | ExportedProgram | _File,
    /,
    *inputs: Any,
    kwargs: dict[str, Any] | None = None,
    expect: Mapping[str, int] | None = None,
    reproducer: _File | None = None,
    target: str | Path = "host",
    policy: str = "always",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: _File | None = None,
    max_compute_units: int | None = None,
    mode: str | None = None,
    dynamic: bool = False,
    standard_ops: bool = False,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
) -> Report:
    """Grafts `model`, runs it, and checks each grafted site and the outputs against the original.

    `model` is a module, a function, an exported program, or the path of an ONNX file that is not
    rewritten yet. A file's inputs go in order or by name, and any that are missing are made up from
    `dims` and `seed`. A program with no inputs runs on its own example.

    Raises `NotEquivalent`, an `AssertionError`, at the first wrong site or output, if nothing was
    grafted, or if a pattern in `expect` was grafted another number of times. For a wrong site it
    writes a small case that needs no model into the folder `reproducer`. Where a fault could not
    have shown, it raises the subclass `CannotJudge`.
    """
    __tracebackhide__ = True
    options = options_among(locals(), verify=True, strict=True, emulate=True)
    expected = Expectation(expect or {})
    try:
        if is_program(model):
            from opgraft.testing import programs

            refuse_unless_for("modules and functions", mode=mode, dynamic=dynamic)
            refuse_unless_for("ONNX files", standard_ops=standard_ops, dims=dims, seed=seed)
            return programs.check(model, inputs, kwargs or {}, options, expected)
        if isinstance(model, str | os.PathLike):
            from opgraft.targets.detect_cpu import target_or_this_cpu
            from opgraft.testing import onnx_files
            from opgraft.verify.onnx.feeds import given_inputs

            refuse_unless_for("modules and functions", mode=mode, dynamic=dynamic)
            feeds = given_inputs(inputs, kwargs or {})
            call = Path(model), feeds, dims or {}, seed, options
            named = target_or_this_cpu(target)
            if standard_ops or named.kernels == "cpu":
                return onnx_files.check(*call, standard_ops, expected)
            from opgraft.testing import onnx_on_devices

            return onnx_on_devices.check(*call, named, expected)
        if not callable(model):
            kind = type(model).__name__
            raise TypeError(f"give a module, a function, a program or a file's path, not {kind}")
        from opgraft.integrations.torch_compile import equivalence

        refuse_unless_for("ONNX files", standard_ops=standard_ops, dims=dims, seed=seed)
        arguments = inputs, kwargs or {}
        report, *caveats = equivalence.check(model, *arguments, options, dynamic, expected.check)
        warn_of(itertools.chain(*caveats), stacklevel=3)
        return report
    except WrongSite as wrong:
        advice = "Pass reproducer=FOLDER for a case that needs no model"
        if reproducer is not None:
            advice = _reproduced(wrong, Path(reproducer), _files_of(model, inputs) | options.files)
        raise NotEquivalent(f"{wrong}\n  {advice}") from None


def _files_of(model: object, inputs: Sequence[Any]) -> dict[Path, str]:
    paths = [Path(path) for path in (model, *inputs[:1]) if isinstance(path, str | os.PathLike)]
    if isinstance(model, str | os.PathLike) and not is_program(model):
        from opgraft.hosts.onnx.loading import load

        paths += load(Path(model)).data_files
    return dict.fromkeys(paths, "it is an input of this check")


def _reproduced(wrong: WrongSite, folder: Path, inputs: Inputs) -> str:
    """A failure to write must not hide the wrong site."""
    files, command = wrong.reproduce(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_files(files, inputs)
    except (OSError, ValueError) as error:
        return f"There is no reproducer: {error}"
    return f"To reproduce it, run: {command}"


def verify(
    original: _File,
    other: _File,
    *,
    inputs: Given | Sequence[Given] = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
) -> Verdict:
    """Whether two ONNX files agree up to rounding, as `opgraft verify` says it.

    `inputs` maps names to arrays, or is the path of an .npz file. A list of them gives several
    calls, as for the two sides of a branch.
    """
    from opgraft.verify.onnx.files import Pair

    return Pair(Path(original), Path(other), inputs, dims or {}, seed).verdict()
