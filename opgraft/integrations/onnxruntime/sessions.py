"""Sessions that run our kernels, and the library as a file for other programs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from opgraft.common.staging import errors_naming, staging_for
from opgraft.hosts.onnx import loading, saving
from opgraft.pipeline.options import Options
from opgraft.runtime.cpp_build import require_compiler_for
from opgraft.runtime.onnxruntime.library import cpu_target, entries_for, library_for, linked
from opgraft.targets.detect_cpu import features_of

File = str | os.PathLike[str]


def inference_session(
    path_or_bytes: File | bytes,
    sess_options: onnxruntime.SessionOptions | None = None,
    providers: Sequence[Any] | None = ("CPUExecutionProvider",),
    provider_options: Sequence[dict[Any, Any]] | None = None,
    *,
    target: str | Path = "host",
    tuning: File | None = None,
    **others: Any,
) -> onnxruntime.InferenceSession:
    """An `onnxruntime.InferenceSession`, with the same arguments, that runs our kernels.

    They are planned for `target` with `tuning`, compiled for this CPU on first use, and cached.
    """
    options = sess_options or onnxruntime.SessionOptions()
    given = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
    is_ort = given[4:8] == b"ORTM" if isinstance(given, bytes) else given.suffix.lower() == ".ort"
    planning = Options.parse({"target": target, "tuning": tuning})
    if not is_ort and (library := library_for(given, planning)):
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(given, options, providers, provider_options, **others)


def write_library(
    models: File | Iterable[File],
    destination: File,
    *,
    target: str | Path = "host",
    tuning: File | None = None,
    progress: saving.Progress = lambda step: None,
) -> list[str]:
    """Writes one custom-op library for all of `models`, and returns the names of its ops."""
    paths = [Path(models)] if isinstance(models, str | os.PathLike) else [*map(Path, models)]
    options = Options.parse({"target": target, "tuning": tuning})
    descriptor, inputs = cpu_target(target), options.files
    require_compiler_for(features_of(target), descriptor.name)
    for path in paths:
        data_files = loading.load(path, needs_bodies=False).data_files
        inputs |= dict.fromkeys(data_files, "it holds the weights of a model")
        inputs[path] = "it is one of the models"
    with staging_for(Path(destination), inputs) as staging:
        nodes = {path: loading.grafted_nodes(path) for path in paths}
        if not (entries := entries_for(nodes, descriptor, options.tuning)):
            names = ", ".join(map(str, paths))
            raise ValueError(f"{names}: there is no grafted node. Run `opgraft rewrite` first")
        library = linked(entries, features_of(target), progress)
        with errors_naming(staging.destination):
            shutil.copy(library, staged := staging.folder / "library")
        staging.publish({staged: staging.destination})
    return list(entries)
