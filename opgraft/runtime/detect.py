"""The descriptor for a real device: the closest built-in one, with the limits that it reports."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import archspec.cpu.detect
import torch
from msgspec.structs import replace

from opgraft.lowering.catalog import built_in_names, load_target
from opgraft.lowering.descriptor import CpuTarget, GpuTarget, Target

TargetT = TypeVar("TargetT", CpuTarget, GpuTarget)


def resolve_target(name: str | Path, devices: Collection[torch.device]) -> Target:
    """`host` is the GPU among a graph's `devices`, or else the CPU."""
    if str(name).lower() != "host":
        return load_target(name)
    for device in devices:
        if device.type == "cuda":
            return describe_gpu(torch.cuda.get_device_properties(device))
    return describe_cpu(cpu_features(), torch.get_num_threads())


@functools.cache
def cpu_features() -> frozenset[str]:
    return frozenset(archspec.cpu.detect.detected_info().features)


def describe_cpu(features: Collection[str], cores: int) -> CpuTarget:
    target = _closest(CpuTarget, features)
    registers = 32 if "asimd" in features else target.limits.vector_registers
    reported = {
        "cores": cores,
        "vector_registers": registers,
        "bf16_dot": "avx512_bf16" in features,
    }
    return replace(target, limits=replace(target.limits, **reported))


def describe_gpu(properties: Any) -> GpuTarget:
    """From what `torch.cuda.get_device_properties` returns."""
    target = _closest(GpuTarget, re.findall(r"\w+", properties.name))
    shared = getattr(properties, "shared_memory_per_block_optin", 0)
    limits = replace(
        target.limits,
        compute_units=properties.multi_processor_count,
        lanes=properties.warp_size,
        shared_bytes=shared or properties.shared_memory_per_block,
        matrix_units=properties.major >= 8,
        dependent_launch=has_dependent_launch(properties),
    )
    return replace(target, limits=limits, name=target.name if target.detect else properties.name)


def has_dependent_launch(properties: Any) -> bool:
    return bool(properties.major >= 9 and not torch.version.hip)


def _closest(kind: type[TargetT], reported: Collection[str]) -> TargetT:
    """A generic descriptor asks for nothing, so one always fits."""
    targets = [target for target in map(load_target, built_in_names()) if isinstance(target, kind)]
    fitting = [target for target in targets if set(target.detect) <= set(reported)]
    return max(fitting, key=lambda target: len(target.detect))
