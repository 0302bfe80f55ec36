"""Builds the onnxruntime library for the grafted nodes of models, and sessions that use it."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from opgraft.common.messages import warn_once
from opgraft.declarations.problem import CannotRun
from opgraft.hosts.onnx import loading, saving
from opgraft.hosts.onnx.signature import ATTRIBUTE, DOMAIN
from opgraft.lowering.tuning.file import Tuning
from opgraft.pipeline.options import Options
from opgraft.runtime.cpp_build import build_library, build_object, used_features
from opgraft.runtime.onnxruntime.op_table import Entry, entry_for
from opgraft.targets.detect_cpu import cpu_features, target_or_this_cpu
from opgraft.targets.schema import CpuTarget


def library_for(
    model: Path | bytes, options: Options, progress: saving.Progress = lambda step: None
) -> Path | None:
    """The cached library for this CPU. None if the model has no grafted node."""
    if not (nodes := loading.grafted_nodes(model)):
        return None
    entries = entries_for({model: nodes}, cpu_target(options.target), options.tuning)
    return linked(entries, cpu_features(), progress)


def cpu_target(name: str | Path) -> CpuTarget:
    if not isinstance(target := target_or_this_cpu(name), CpuTarget):
        raise ValueError(f"{target.name} is no CPU, and our onnxruntime kernels run on CPUs only")
    return target


def entries_for(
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
#include "onnxruntime_table.h"
using namespace opgraft::nodes;

{declarations}
static const std::initializer_list<Op> kOps = {{
{rows}}};

extern "C" __attribute__((visibility("default"))) ort::Status* RegisterCustomOps(
    ort::SessionOptions* options, const ort::ApiBase* base) {{
  const char* lacking = nullptr;
{checks}  return offer(kOps, "{domain}", lacking, options, base);
}}
"""
