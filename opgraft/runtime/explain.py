"""Says what would be grafted, for either host. Only the one in question is imported."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opgraft.options import Options, refuse_unless_for
from opgraft.report import Report
from opgraft.runtime.sources import is_program

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def explain(
    model: Callable[..., Any] | ExportedProgram | str | os.PathLike[str],
    /,
    *inputs: Any,
    kwargs: dict[str, Any] | None = None,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: str | os.PathLike[str] | None = None,
    max_compute_units: int | None = None,
    mode: str | None = "reduce-overhead",
    dynamic: bool = False,
    standard_ops: bool = False,
) -> Report:
    """What `torch.compile(model, backend="opgraft")` would graft for this call, and why.

    `model(*inputs, **kwargs)` runs once, on its own device and without gradients. `target` need
    not be that device. `mode` and `dynamic` are those that torch.compile would get.

    For an ONNX file's path or an exported program it is what `rewrite` would graft, with no inputs.
    """
    given: dict[str, Any]
    given = {"target": target, "policy": policy, "disable": disable, "approximate": approximate}
    given |= {"tuning": tuning, "max_compute_units": max_compute_units}
    options = Options.parse({**given, "mode": mode})
    if is_program(model):
        from opgraft.runtime import programs

        refuse_unless_for("ONNX files", standard_ops=standard_ops)
        return programs.explain(model, options)
    if isinstance(model, str | os.PathLike):
        from opgraft.runtime.onnx import rewrite

        return rewrite.explain(Path(model), options, standard_ops)
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"explain takes a module, a function, a program or a path, not {kind}")
    refuse_unless_for("ONNX files", standard_ops=standard_ops)
    from opgraft.runtime import explain_torch

    return explain_torch.explain(model, inputs, kwargs or {}, options, dynamic)
