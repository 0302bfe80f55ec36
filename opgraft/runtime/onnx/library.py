"""Builds the onnxruntime library for the grafted nodes of models, and sessions that use it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnxruntime

from opgraft.hosts.onnx import loading, saving
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN
from opgraft.lowering.descriptor import CpuTarget
from opgraft.lowering.problem import CannotRun
from opgraft.lowering.tuning.table import Tuning
from opgraft.options import Options
from opgraft.runtime.cpp_build import (
    build_library,
    build_object,
    require_compiler_for,
    used_features,
)
from opgraft.runtime.detect_cpu import cpu_features, features_of, target_or_this_cpu
from opgraft.runtime.onnx.op_table import Entry, entry_for
from opgraft.runtime.warn import warn_once
from opgraft.staging import errors_naming, staging_for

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


def library_for(
    model: Path | bytes, options: Options, progress: saving.Progress = lambda step: None
) -> Path | None:
    """The cached library for this CPU. None if the model has no grafted node."""
    if not (nodes := loading.grafted_nodes(model)):
        return None
    entries = _entries({model: nodes}, cpu_target(options.target), options.tuning)
    return linked(entries, cpu_features(), progress)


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
        if not (entries := _entries(nodes, descriptor, options.tuning)):
            names = ", ".join(map(str, paths))
            raise ValueError(f"{names}: there is no grafted node. Run `opgraft rewrite` first")
        library = linked(entries, features_of(target), progress)
        with errors_naming(staging.destination):
            shutil.copy(library, staged := staging.folder / "library")
        staging.publish({staged: staging.destination})
    return list(entries)


def cpu_target(name: str | Path) -> CpuTarget:
    if not isinstance(target := target_or_this_cpu(name), CpuTarget):
        raise ValueError(f"{target.name} is no CPU, and our onnxruntime kernels run on CPUs only")
    return target


def _entries(
    models: Mapping[Any, set[tuple[str, str]]], target: CpuTarget, tuning: Tuning
) -> dict[str, Entry]:
    entries = {}
    for note in tuning.notes(target, node_by_node=True):
        warn_once(note)
    for model, nodes in models.items():
        for op_type, text in nodes:
            try:
                entries[op_type] = entry_for(op_type, text, target, tuning)
            except (ValueError, CannotRun) as error:
                place = f"{model}: " if isinstance(model, Path) else ""
                raise ValueError(f"{place}the `{ATTRIBUTE}` of {op_type!r}: {error}") from None
    return dict(sorted(entries.items()))


def linked(
    entries: dict[str, Entry],
    features: Collection[str],
    progress: saving.Progress = lambda step: None,
) -> Path:
    """Builds a library. Each kernel is an object of its own, which models share in the cache."""
    kernels = {symbol: source for e in entries.values() for symbol, source in e.kernels.items()}
    objects: list[Path] = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for built in pool.map(lambda source: build_object(source, features), kernels.values()):
            objects.append(built)
            progress(f"compiling kernels: {len(objects)} of {len(kernels)}")
    source = _SOURCE.format(
        declarations="".join(
            f'extern "C" int {symbol}(const void*{", void*" * entry.pointers});\n'
            for entry in entries.values()
            for symbol in entry.kernels
        ),
        rows="".join(entry.row for entry in entries.values()),
        # Not every compiler can ask about f16c, and every CPU with AVX2 has it.
        checks="".join(
            f'  if (!__builtin_cpu_supports("{name.replace("_", "")}")) lacking = "{name}";\n'
            for name in reversed(used_features(features))
            if name != "f16c"
        ),
        domain=DOMAIN,
    )
    offering = build_object('#include "onnxruntime_library.h"\n', ())
    return build_library(source, (), [offering, *objects])


_SOURCE = """\
#include "onnxruntime_node.h"
using namespace opgraft::nodes;

{declarations}
static const std::vector<Op> kOps = {{
{rows}}};

extern "C" __attribute__((visibility("default"))) ort::Status* RegisterCustomOps(
    ort::SessionOptions* options, const ort::ApiBase* base) {{
  const char* lacking = nullptr;
{checks}  return offer(kOps, "{domain}", lacking, options, base);
}}
"""
