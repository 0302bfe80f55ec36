"""Emits for either host. Only the one in question is imported."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from opgraft.options import Options, refuse_unless_for
from opgraft.runtime.emit.folder import Emitted


def emit(
    model: Callable[..., Any] | str | os.PathLike[str],
    /,
    *inputs: Any,
    output: str | os.PathLike[str],
    kwargs: dict[str, Any] | None = None,
    target: str | Path = "host",
    dialect: str | None = None,
    policy: str = "profitable",
    disable: Iterable[str] = (),
    approximate: bool = True,
    tuning: str | os.PathLike[str] | None = None,
    max_compute_units: int | None = None,
    dims: Mapping[str, int] | None = None,
    dynamic_shapes: Any = None,
) -> Emitted:
    """Writes `target`'s kernels for a model into the folder `output`, with a `launch.json`.

    They are WGSL, PTX, AMD code objects, C++ or tiled MLIR, for the sizes of this call. `model` is
    a module, a function, or the path of an ONNX file, whose dynamic axes are sized by `dims`.

    With a `dialect`, `torch` or `linalg`, it writes the whole model as `model.mlir` instead. Each
    fused op is a function there. `dynamic_shapes` is then passed to `torch.export`.
    """
    given: dict[str, Any]
    given = {"target": target, "policy": policy, "disable": disable, "approximate": approximate}
    options = Options.parse(given | {"tuning": tuning, "max_compute_units": max_compute_units})
    if dynamic_shapes is not None and (not dialect or not callable(model)):
        raise ValueError("dynamic_shapes is for a module or a function, with a dialect")
    if isinstance(model, str | os.PathLike):
        from opgraft.runtime.emit import onnx_files

        if inputs or kwargs:
            raise ValueError("an ONNX file takes no inputs here: give its sizes in dims")
        return onnx_files.emit(Path(model), dims or {}, options, dialect, Path(output))
    if not callable(model):
        kind = type(model).__name__
        raise TypeError(f"emit takes a module, a function or an ONNX file's path, not {kind}")
    refuse_unless_for("ONNX files", dims=dims)
    from opgraft.runtime.emit import torch_models

    call = model, inputs, kwargs or {}
    return torch_models.emit(*call, options, dialect, dynamic_shapes, Path(output))
