"""The kernels that could run a problem, each with its knobs."""

from __future__ import annotations

from typing import Any

from opgraft.ir.schedule import Schedule
from opgraft.lowering.problem import Problem
from opgraft.lowering.tuning.space import Space
from opgraft.lowering.tuning.spaces import cpu, gpu
from opgraft.targets.schema import CpuTarget, GpuTarget, Target


def spaces(problem: Problem[Any], schedule: Schedule, tokens: int, target: Target) -> list[Space]:
    """The first is that of the kernel which the rule's `schedule` has for `tokens`."""
    ruled = schedule.variant_for(tokens)
    if isinstance(target, CpuTarget):
        variants = [ruled, *cpu.alternatives(problem, tokens, target)]
        found = [cpu.space_of(variant, problem, tokens, target) for variant in variants]
    elif isinstance(target, GpuTarget):
        variants = [ruled, *gpu.alternatives(problem, tokens, target)]
        found = [gpu.space_of(variant, problem, tokens, target) for variant in variants]
    else:
        return []
    return [found[0], *(space for space in found[1:] if space.kernel != ruled.kernel)]
