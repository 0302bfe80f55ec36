"""The launch of a variant, and what it uses of each of the target's limits.

Rules, the tuner's candidates and stored entries are all held to this one account.
"""

from __future__ import annotations

from typing import Any

from opgraft.ir.schedule import Variant
from opgraft.lowering.footprint import banked, cpu, gpu, vulkan
from opgraft.lowering.footprint.base import Footprint
from opgraft.lowering.problem import Problem
from opgraft.targets.schema import CpuTarget, GpuTarget, Target, VulkanTarget


def footprint(
    variant: Variant, problem: Problem[Any], target: Target, tokens: int | None = None
) -> Footprint:
    """At `tokens`, or else at the count that was traced."""
    tokens = tokens or (1 if problem.tokens is None else problem.tokens)
    if isinstance(target, CpuTarget):
        return cpu.footprint(variant, problem, target, tokens)
    if isinstance(target, GpuTarget):
        return gpu.footprint(variant, problem, target, tokens)
    if isinstance(target, VulkanTarget):
        return vulkan.footprint(variant, problem, target, tokens)
    return banked.footprint(variant, problem, target, tokens)


def excess(
    variant: Variant, problem: Problem[Any], target: Target, tokens: int | None = None
) -> str | None:
    """Names a limit that it would pass."""
    for use in footprint(variant, problem, target, tokens).uses:
        if use.limit is not None and use.used > use.limit:
            return f"it needs {use.used} {use.resource}, and the target has {use.limit}"
    return None
