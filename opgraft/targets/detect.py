"""The descriptor for a real device: the closest built-in one, with the limits that it reports."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from opgraft.targets.adapter import named_or_adapter
from opgraft.targets.catalog import built_in_targets, closest
from opgraft.targets.detect_cpu import cpu_features, describe_cpu
from opgraft.targets.schema import GpuTarget, Target

GPUS = ("cuda", "xpu")
"""The types of device that Triton runs on. torch calls an AMD GPU `cuda` too."""
_SUMS_IN_TENSOR_MEMORY = (10, 11)
"""They multiply as the B200 does. Version 10 has its fault in Triton 3.6; 11 is a precaution."""


def resolve_target(name: str | Path, devices: Collection[torch.device]) -> Target:
    """`host` is the GPU among a graph's `devices`, or else the CPU."""
    if str(name).lower() != "host":
        return named_or_adapter(name)
    for device in devices:
        if device.type == "cuda":
            return describe_gpu(torch.cuda.get_device_properties(device))
        if device.type == "xpu":
            return describe_xpu(torch.xpu.get_device_properties(device))
    return describe_cpu(cpu_features(), torch.get_num_threads())


def present_devices() -> list[torch.device]:
    gpus = [name for name in GPUS if getattr(torch, name).is_available()]
    return [torch.device(name) for name in (*gpus, "cpu")]


def is_here(target: Target) -> bool:
    on_gpu = isinstance(target, GpuTarget)
    reported = _words(torch.cuda.get_device_name()) if on_gpu else cpu_features()
    return set(target.detect) <= set(reported)


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name)


def describe_gpu(properties: Any) -> GpuTarget:
    """From what `torch.cuda.get_device_properties` returns."""
    target = closest(GpuTarget, _words(properties.name))
    architecture = f"sm_{properties.major}{properties.minor}"
    if torch.version.hip:
        # AMD's rules go by the architecture, and many of its cards report no product name.
        architecture = properties.gcnArchName.partition(":")[0]
        alike = (t for t in built_in_targets(GpuTarget) if t.limits.architecture == architecture)
        target = next(alike, replace(target, limits=replace(target.limits, tf32=False)))
    elif properties.major in _SUMS_IN_TENSOR_MEMORY:
        target = replace(target, preferences=replace(target.preferences, pipelines_norm=False))
    shared = getattr(properties, "shared_memory_per_block_optin", 0)
    return _as_reported(
        target,
        properties.name,
        architecture=architecture,
        compute_units=properties.multi_processor_count,
        lanes=properties.warp_size,
        shared_bytes=shared or properties.shared_memory_per_block,
        matrix_units=properties.major >= 8,
        dependent_launch=has_dependent_launch(properties),
    )


def describe_xpu(properties: Any) -> GpuTarget:
    """From what `torch.xpu.get_device_properties` returns."""
    return _as_reported(
        closest(GpuTarget, _words(properties.name)),
        properties.name,
        compute_units=properties.gpu_subslice_count,
        lanes=max(min(properties.sub_group_sizes), 16),
        threads_per_workgroup=properties.max_work_group_size,
    )


def _as_reported(target: GpuTarget, name: str, **reported: Any) -> GpuTarget:
    limits = replace(target.limits, **reported)
    is_listed = bool(target.detect) and set(target.detect) <= set(_words(name))
    if not is_listed or limits.compute_units != target.limits.compute_units:
        # Another card of the same name or architecture, such as the H100 PCIe.
        limits = replace(limits, bandwidth_gb_s=None, matrix_tflops=None, fp32_tflops=None)
    return replace(target, limits=limits, name=target.name if target.detect else name)


def has_dependent_launch(properties: Any) -> bool:
    return bool(properties.major >= 9 and not torch.version.hip)
