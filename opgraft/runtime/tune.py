"""Tunes a model of either host. Only the one in question is imported."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from opgraft.options import Options, refuse_unless_for
from opgraft.runtime.tuner.summary import TuningReport


def tune(
    model: Callable[..., Any] | str | os.PathLike[str],
    /,
    *inputs: Any,
    output: str | os.PathLike[str],
    budget: float = 120,
    kwargs: dict[str, Any] | None = None,
    target: str | Path = "host",
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    max_compute_units: int | None = None,
    mode: str | None = "reduce-overhead",
    dynamic: bool = False,
    dims: Mapping[str, int] | None = None,
) -> TuningReport:
    """Times the kernels and the original of each site on this device, for about `budget` seconds.

    The results are added to the tuning file `output`, which the option `tuning` then takes.
    `model(*inputs, **kwargs)` runs once, to give the sizes. The other arguments are those that
    torch.compile will get, since they decide which ops are merged.

    For the path of an ONNX file, the sizes come from `inputs` or `dims`.
    """
    given = {"target": target, "policy": policy, "disable": disable, "approximate": approximate}
    options = Options.parse({**given, "mode": mode, "max_compute_units": max_compute_units})
    if isinstance(model, str | os.PathLike):
        from opgraft.runtime.onnx import tune as onnx_files
        from opgraft.runtime.onnx.verify.feeds import given_inputs

        feeds = given_inputs(inputs, kwargs or {})
        return onnx_files.tune(Path(model), feeds, dims or {}, options, output, budget)
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"tune takes a module, a function or an ONNX file's path, not {kind}")
    refuse_unless_for("ONNX files", dims=dims)
    from opgraft.runtime.tuner import tune_torch

    return tune_torch.tune(model, inputs, kwargs or {}, options, dynamic, output, budget)
