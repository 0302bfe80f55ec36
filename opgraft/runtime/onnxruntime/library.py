"""Builds the onnxruntime library for the grafted nodes of models, and sessions that use it."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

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


class KernelSet(NamedTuple):
    """A library's ops for the CPUs that have these instruction sets."""

    entries: dict[str, Entry]
    features: Collection[str]

    @property
    def tag(self) -> str:
        return "_".join(used_features(self.features)) or "any"


def library_for(
    model: Path | bytes, options: Options, progress: saving.Progress = lambda step: None
) -> Path | None:
    """The cached library for this CPU. None if the model has no grafted node."""
    if not (nodes := loading.grafted_nodes(model)):
        return None
    target = cpu_target(options.target)
    warn_if_unused(options.tuning, [target])
    entries = entries_for({model: nodes}, target, options.tuning)
    return linked([KernelSet(entries, cpu_features())], progress)


def cpu_target(name: str | Path) -> CpuTarget:
    if not isinstance(target := target_or_this_cpu(name), CpuTarget):
        raise ValueError(f"{target.name} is no CPU, and our onnxruntime kernels run on CPUs only")
    return target


def warn_if_unused(tuning: Tuning, targets: Collection[CpuTarget]) -> None:
    notes = [tuning.notes(target, node_by_node=True) for target in targets]
    for note in notes[0] if all(notes) else ():
        warn_once(note)


def entries_for(
    models: Mapping[Any, set[tuple[str, str]]], target: CpuTarget, tuning: Tuning
) -> dict[str, Entry]:
    entries = {}
    for model, nodes in models.items():
        for op_type, text in nodes:
            try:
                entries[op_type] = entry_for(op_type, text, target, tuning)
            except (ValueError, CannotRun) as error:
                place = f"{model}: " if isinstance(model, Path) else ""
                raise ValueError(f"{place}the `{ATTRIBUTE}` of {op_type!r}: {error}") from None
    return dict(sorted(entries.items()))


def linked(sets: Sequence[KernelSet], progress: saving.Progress = lambda step: None) -> Path:
    """Builds a library, which takes the widest set that the CPU can run when it is registered.

    Each kernel is an object of its own, which models share in the cache.
    """
    # Narrowest first: of a function that several objects hold, the linker keeps the first.
    sets = sorted(sets, key=lambda one: len(used_features(one.features)))
    kernels = {
        _own(source, entry, one): one.features
        for one in sets
        for entry in one.entries.values()
        for source in entry.kernels.values()
    }
    objects = [build_object('#include "onnxruntime_library.h"\n', ())]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for count, built in enumerate(pool.map(build_object, kernels, kernels.values()), start=1):
            objects.append(built)
            progress(f"compiling kernels: {count} of {len(kernels)}")
    source = _SOURCE.format(
        tables="".join(map(_table, sets)),
        picks="".join(_PICK.format(tag=one.tag, domain=DOMAIN) for one in reversed(sets[1:])),
        tag=sets[0].tag,
        domain=DOMAIN,
    )
    return build_library(source, (), objects)


def _own(source: str, entry: Entry, kernels: KernelSet) -> str:
    """A kernel's source, with no name that another set's could have for other instructions."""
    return f"#define opgraft opgraft_{kernels.tag}\n{_tagged(source, entry, kernels)}"


def _tagged(text: str, entry: Entry, kernels: KernelSet) -> str:
    for symbol in entry.kernels:
        text = text.replace(symbol, f"{symbol}_{kernels.tag}")
    return text


def _table(kernels: KernelSet) -> str:
    entries = kernels.entries.values()
    return _TABLE.format(
        tag=kernels.tag,
        declarations="".join(
            f'extern "C" int {symbol}_{kernels.tag}(const void*{", void*" * entry.pointers});\n'
            for entry in entries
            for symbol in entry.kernels
        ),
        rows="".join(_tagged(entry.row, entry, kernels) for entry in entries),
        # Not every compiler can ask about f16c, and every CPU with AVX2 has it.
        checks="".join(
            f'  if (!__builtin_cpu_supports("{name.replace("_", "")}")) return "{name}";\n'
            for name in used_features(kernels.features)
            if name != "f16c"
        ),
    )


_TABLE = """
{declarations}
static const std::initializer_list<Op> ops_{tag} = {{
{rows}}};

static const char* lacking_{tag}() {{
{checks}  return nullptr;
}}
"""
_PICK = """\
  if (!lacking_{tag}()) return offer(ops_{tag}, "{domain}", nullptr, options, base);
"""
_SOURCE = """\
#include "onnxruntime_table.h"
using namespace opgraft::nodes;
{tables}
extern "C" __attribute__((visibility("default"))) ort::Status* RegisterCustomOps(
    ort::SessionOptions* options, const ort::ApiBase* base) {{
{picks}  return offer(ops_{tag}, "{domain}", lacking_{tag}(), options, base);
}}
"""
