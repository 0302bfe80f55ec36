"""Rewrites a folder for onnxruntime-genai, which then loads our library by itself."""

from __future__ import annotations

import contextlib
import glob
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from opgraft.common.staging import errors_naming, staging_folder_for
from opgraft.hosts.onnx import loading
from opgraft.hosts.onnx.genai import CONFIG, LIBRARY_KEY, Folder
from opgraft.hosts.onnx.saving import Progress, data_files_beside
from opgraft.integrations.onnxruntime.sessions import carried_targets, kernel_sets
from opgraft.pipeline.options import Options
from opgraft.report import Report
from opgraft.runtime.onnxruntime.library import linked

LIBRARY = "libopgraft.so"


def rewrite_folder(
    source: Path,
    destination: Path,
    options: Options,
    rewrite: Callable[[Path, Path], Report],
    progress: Progress,
) -> Report:
    """`rewrite` is for the decoder's file. All other files are copied."""
    folder = Folder.read(source)
    if (other := folder.session_options.pop(LIBRARY_KEY, LIBRARY)) != LIBRARY:
        raise ValueError(f"{source / CONFIG}: it names the library {other}, and cannot name two")
    if providers := folder.session_options.get("provider_options"):
        raise ValueError(
            f"{source / CONFIG}: it is for {json.dumps(providers)}, and we run on CPUs"
        )
    others = _other_files(folder)
    with staging_folder_for(destination, source, _is_earlier_output(destination, folder)) as staged:
        model = staged / folder.model.relative_to(source)
        progress("copying the other files")
        with errors_naming(destination):
            for path in others:
                (copy := staged / path.relative_to(source)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                shutil.copyfile(path, copy)
            model.parent.mkdir(parents=True, exist_ok=True)
        report = rewrite(folder.model, model)
        if nodes := loading.grafted_nodes(model):
            sets = kernel_sets({model: nodes}, carried_targets([options.target]), options.tuning)
            library = linked(sets, progress)
            with errors_naming(destination):
                shutil.copy(library, staged / LIBRARY)
            folder.session_options[LIBRARY_KEY] = LIBRARY
            report.notes.append(
                f"{CONFIG} names {LIBRARY}, which was built for the target {report.target}."
            )
        (staged / CONFIG).write_text(json.dumps(folder.config, indent=4), encoding="utf-8")
    report.files.update(
        {
            path.absolute(): "it is a part of a model"
            for top in (source, destination)
            for path in top.iterdir()
        }
    )
    return report


def _other_files(folder: Folder) -> set[Path]:
    """All but the decoder's own. Data that another model reads too is one of them."""

    def data_of(model: Path) -> set[Path]:
        return {(model.parent / name).resolve() for name in loading.data_files_named_by(model)}

    # Unlike `Path.rglob`, this follows a link to a folder, and skips what is hidden.
    names = glob.glob("**", root_dir=folder.path, recursive=True)  # noqa: PTH207
    found = (folder.path / name for name in names)
    files = {*filter(Path.is_file, found)} - {
        folder.model,
        folder.path / CONFIG,
        folder.path / LIBRARY,
    }
    own = data_of(folder.model)
    for path in files:
        with contextlib.suppress(ValueError):  # What is no model reads no data.
            own -= data_of(path) if path.suffix.lower() == ".onnx" else set()
    return {path for path in files if path.resolve() not in own}


def _is_earlier_output(destination: Path, source: Folder) -> bool:
    """Whether it holds our library, and no file that a rewrite would not write."""
    model = destination / source.model.relative_to(source.path)
    if not ((destination / LIBRARY).is_file() and model.is_file()):
        return False
    written = {destination / LIBRARY, *data_files_beside(model)}
    return all(
        path in written or (source.path / path.relative_to(destination)).exists()
        for path in destination.rglob("*")
    )
