"""Sessions that run our kernels, and the library as a file for other programs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from opgraft.common.staging import errors_naming, staging_for
from opgraft.hosts.onnx import loading, saving
from opgraft.lowering.tuning.file import Tuning
from opgraft.pipeline.options import Options
from opgraft.runtime.cpp_build import can_build_for, require_compiler_for, used_features
from opgraft.runtime.onnxruntime.library import (
    KernelSet,
    cpu_target,
    entries_for,
    library_for,
    linked,
    warn_if_unused,
)
from opgraft.targets.catalog import built_in_targets, own_files
from opgraft.targets.detect_cpu import features_of
from opgraft.targets.schema import CpuTarget

_VNNI = "avx512_vnni"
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
    target: str | Path | Iterable[str | Path] = "host",
    tuning: File | None = None,
    progress: saving.Progress = lambda step: None,
) -> list[str]:
    """Writes one custom-op library for all of `models`, and returns the names of its ops.

    It has kernels for each `target`, and for the wider instruction sets after a built-in one.
    """
    paths = [Path(models)] if isinstance(models, str | os.PathLike) else [*map(Path, models)]
    names = [target] if isinstance(target, str | os.PathLike) else [*target]
    targets = carried_targets(names)
    options = [Options.parse({"target": name, "tuning": tuning}) for name in names]
    tuned, inputs = options[0].tuning, {file: why for o in options for file, why in o.files.items()}
    warn_if_unused(tuned, [descriptor for descriptor, _ in targets])
    for path in paths:
        data_files = loading.load(path, needs_bodies=False).data_files
        inputs |= dict.fromkeys(data_files, "it holds the weights of a model")
        inputs[path] = "it is one of the models"
    with staging_for(Path(destination), inputs) as staging:
        nodes = {path: loading.grafted_nodes(path) for path in paths}
        if not any(nodes.values()):
            files = ", ".join(map(str, paths))
            raise ValueError(f"{files}: there is no grafted node. Run `opgraft rewrite` first")
        sets = kernel_sets(nodes, targets, tuned)
        library = linked(sets, progress)
        with errors_naming(staging.destination):
            shutil.copy(library, staged := staging.folder / "library")
        staging.publish({staged: staging.destination})
    return list(sets[0].entries)


def kernel_sets(
    nodes: Mapping[Path, set[tuple[str, str]]],
    targets: Sequence[tuple[CpuTarget, Collection[str]]],
    tuning: Tuning,
) -> list[KernelSet]:
    """One for each target. Kernels that multiply integers get one with VNNI too, which none has."""
    sets = [KernelSet(entries_for(nodes, one, tuning), features) for one, features in targets]
    entries, features = max(sets, key=lambda one: len(used_features(one.features)))
    sources = (source for entry in entries.values() for source in entry.kernels.values())
    gains = "avx512bw" in features and any('"int8.h"' in source for source in sources)
    return sets + [KernelSet(entries, [*features, _VNNI])] * (gains and _VNNI not in features)


def carried_targets(names: Sequence[str | Path]) -> list[tuple[CpuTarget, Collection[str]]]:
    """Those that a library for `names` has kernels for, each with its instruction sets.

    onnxruntime uses the widest that the CPU has, and narrower kernels would lose to its own.
    """
    if not names:
        raise ValueError("a library needs at least one target")
    carried: dict[frozenset[str], tuple[CpuTarget, Collection[str]]] = {}
    floors = []
    for name in names:
        target, features = cpu_target(name), features_of(name)
        require_compiler_for(features, target.name)
        used = frozenset(used_features(features))
        if (other := carried.setdefault(used, (target, features))[0]) != target:
            raise ValueError(
                f"{other.name} and {target.name} use the same instruction sets, so a library "
                "could not choose between them. Name one"
            )
        floors += [] if own_files(name) else [used]
    for target in sorted(built_in_targets(CpuTarget), key=lambda target: len(target.detect)):
        used = frozenset(used_features(target.detect))
        if any(floor < used for floor in floors) and can_build_for(used):
            carried.setdefault(used, (target, target.detect))
    return [*carried.values()]
