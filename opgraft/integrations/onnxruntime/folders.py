"""Rewrites a folder for onnxruntime-genai, which then loads our library by itself."""

from __future__ import annotations

import glob
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from opgraft.common.staging import errors_naming, staging_folder_for
from opgraft.hosts.onnx import loading
from opgraft.hosts.onnx.genai import CONFIG, LIBRARY_KEY, Folder
from opgraft.hosts.onnx.saving import Progress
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
    ours = {folder.model, source / CONFIG, source / LIBRARY}
    ours |= {folder.model.parent / name for name in loading.data_files_named_by(folder.model)}
    with staging_folder_for(destination, source, _is_earlier_output(destination, folder)) as staged:
        model = staged / folder.model.relative_to(source)
        progress("copying the other files")
        with errors_naming(destination):
            for path in sorted(source.rglob("*")):
                is_hidden = any(part.startswith(".") for part in path.relative_to(source).parts)
                if path.is_file() and path not in ours and not is_hidden:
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


def _is_earlier_output(destination: Path, source: Folder) -> bool:
    """Whether it holds our library, and no file that a rewrite would not write."""
    model = source.model.relative_to(source.path)
    names = (path.relative_to(destination) for path in destination.rglob("*"))
    own = [
        name
        for name in names
        if not (source.path / name).exists() and not name.match(f"{glob.escape(model.name)}*.data")
    ]
    return (destination / LIBRARY).is_file() and {*own} <= {Path(LIBRARY)}
