"""The descriptor for the CPU that we run on. It needs no host framework."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Collection
from pathlib import Path

import archspec.cpu.detect
from msgspec.structs import replace

from opgraft.targets.adapter import named_or_adapter
from opgraft.targets.catalog import closest, load_target
from opgraft.targets.schema import CpuTarget, Target


def target_or_this_cpu(name: str | Path) -> Target:
    is_host = str(name).lower() == "host"
    return describe_cpu(cpu_features(), os.cpu_count() or 1) if is_host else named_or_adapter(name)


def features_of(name: str | Path) -> Collection[str]:
    """The instruction sets that every CPU of a target has."""
    return cpu_features() if str(name).lower() == "host" else load_target(name).detect


@functools.cache
def cpu_features() -> frozenset[str]:
    reported = frozenset(archspec.cpu.detect.detected_info().features)
    # Every 64-bit Arm has NEON, and macOS lists no features.
    return reported | {"asimd"} if platform.machine().lower() in ("arm64", "aarch64") else reported


def cpu_name() -> str:
    return str(archspec.cpu.detect.brand_string() or archspec.cpu.detect.host().name)


def describe_cpu(features: Collection[str], cores: int) -> CpuTarget:
    target = closest(CpuTarget, features)
    limits = replace(target.limits, cores=cores, bf16_dot="avx512_bf16" in features)
    limits = replace(limits, int8_dot="avx512_vnni" in features)
    # Only AMD's cores have SSE4a. The second prefetch costs them 7%, and gains Intel's 20%.
    return replace(target, limits=replace(limits, needs_l2_prefetch="sse4a" not in features))
