"""This machine's Vulkan adapter, through wgpu, and the descriptor for it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from opgraft.common.extras import Unavailable, require
from opgraft.targets.catalog import closest, load_target
from opgraft.targets.schema import Target, VulkanTarget

_HOW_TO_INSTALL = (
    "Install your GPU's Vulkan driver, or one that runs on the CPU "
    "(Debian and Ubuntu: `apt install mesa-vulkan-drivers`)."
)
_PREFERRED = ("DiscreteGPU", "IntegratedGPU")
_MOST_BUFFER_BYTES = 1 << 31
"""Shaders count in 32 bits."""


@functools.cache
def device() -> Any:
    """It has all of its adapter's limits. A real GPU comes before one that is emulated."""
    # Mesa's OpenGL driver makes its LLVM global, and importing Triton or torch-mlir then crashes.
    with contextlib.suppress(RuntimeError):  # The user has made wgpu's one instance already.
        require("wgpu.backends.wgpu_native.extras").set_instance_extras(backends=["Primary"])
    adapters = require("wgpu").gpu.enumerate_adapters_sync()
    usable = [a for a in adapters if a.info["backend_type"] in ("Vulkan", "Metal", "D3D12")]
    if not usable:
        raise Unavailable(f"wgpu finds no Vulkan adapter. {_HOW_TO_INSTALL}")
    ordered = [a for kind in _PREFERRED for a in usable if a.info["adapter_type"] == kind]
    return [*ordered, *usable][0].request_device_sync()


def adapter_name() -> str:
    return str(device().adapter_info["device"])


def buffer_limit(limits: Mapping[str, int]) -> int:
    sizes = limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]
    return min(*sizes, _MOST_BUFFER_BYTES)


def named_or_adapter(name: str | Path) -> Target:
    if str(name).lower() != "vulkan":
        return load_target(name)
    return describe_adapter(adapter_name(), device().limits)


def describe_adapter(name: str, reported: Mapping[str, int]) -> VulkanTarget:
    target = closest(VulkanTarget, re.findall(r"\w+", name))
    limits = replace(
        target.limits,
        threads_per_workgroup=reported["max-compute-invocations-per-workgroup"],
        workgroup_size=tuple(reported[f"max-compute-workgroup-size-{axis}"] for axis in "xyz"),
        shared_bytes=reported["max-compute-workgroup-storage-size"],
        workgroup_counts=(reported["max-compute-workgroups-per-dimension"],) * 3,
        buffer_bytes=buffer_limit(reported),
    )
    return replace(target, limits=limits, name=target.name if target.detect else name)
