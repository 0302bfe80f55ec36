"""The descriptor for a real device: the closest built-in one, with the limits that it reports."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from opgraft.lowering.catalog import closest, load_target
from opgraft.lowering.descriptor import GpuTarget, Target
from opgraft.runtime.detect_cpu import cpu_features, describe_cpu


def resolve_target(name: str | Path, devices: Collection[torch.device]) -> Target:
    """`host` is the GPU among a graph's `devices`, or else the CPU."""
    if str(name).lower() != "host":
        return load_target(name)
    for device in devices:
        if device.type == "cuda":
            return describe_gpu(torch.cuda.get_device_properties(device))
    return describe_cpu(cpu_features(), torch.get_num_threads())


def present_devices() -> list[torch.device]:
    return [torch.device(name) for name in ("cuda", "cpu")[not torch.cuda.is_available() :]]


def is_here(target: Target) -> bool:
    on_gpu = isinstance(target, GpuTarget)
    reported = _words(torch.cuda.get_device_name()) if on_gpu else cpu_features()
    return set(target.detect) <= set(reported)


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name)


def describe_gpu(properties: Any) -> GpuTarget:
    """From what `torch.cuda.get_device_properties` returns."""
    target = closest(GpuTarget, _words(properties.name))
    shared = getattr(properties, "shared_memory_per_block_optin", 0)
    limits = replace(
        target.limits,
        compute_units=properties.multi_processor_count,
        lanes=properties.warp_size,
        shared_bytes=shared or properties.shared_memory_per_block,
        matrix_units=properties.major >= 8,
        dependent_launch=has_dependent_launch(properties),
    )
    if limits.compute_units != target.limits.compute_units:
        # Another card of the same name, such as the H100 PCIe.
        limits = replace(limits, bandwidth_gb_s=None, matrix_tflops=None, fp32_tflops=None)
    return replace(target, limits=limits, name=target.name if target.detect else properties.name)


def has_dependent_launch(properties: Any) -> bool:
    return bool(properties.major >= 9 and not torch.version.hip)
