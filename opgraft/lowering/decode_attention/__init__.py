"""Plans `fused.decode_attention`. Its time is that of reading the visible part of the caches."""

from __future__ import annotations

from functools import partial

from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.schedule import Schedule
from opgraft.lowering.decode_attention import cpu, gpu
from opgraft.lowering.decode_attention.cache import cache_of
from opgraft.lowering.problem import CannotRun, Plan, Problem, weigh
from opgraft.lowering.tokens import by_tokens
from opgraft.targets.schema import CpuTarget, GpuTarget

_MOST_TOKENS = 16
_WIDEST_HEAD = 512


def plan(problem: Problem[DecodeAttentionAttrs], target: CpuTarget | GpuTarget) -> Plan:
    cache = cache_of(problem)
    if (tokens := problem.tokens or 0) > _MOST_TOKENS:
        raise CannotRun(f"it has {tokens} tokens, and the kernels are for up to {_MOST_TOKENS}")
    if (width := max(cache.width, cache.value_width)) > _WIDEST_HEAD:
        raise CannotRun(f"its heads have {width} channels, and the kernels take {_WIDEST_HEAD}")
    if isinstance(target, CpuTarget):
        variants = by_tokens(problem, partial(cpu.variant, cache, target), _MOST_TOKENS)
    else:
        variants = by_tokens(problem, partial(gpu.variant, cache, target), _MOST_TOKENS)
    verdict = _verdict(Schedule(target.kernels, variants), problem, target)
    # Alone, it would be timed on made-up masks and on copies of its caches.
    return verdict._replace(can_be_timed=False)


def _verdict(
    schedule: Schedule, problem: Problem[DecodeAttentionAttrs], target: CpuTarget | GpuTarget
) -> Plan:
    gains = target.preferences.decode_attention
    if problem.tokens is None:
        return Plan(schedule, False, "the token count is not known in advance")
    if problem.copies_to_update:
        return Plan(schedule, False, "its caches are parts of another tensor, and would be copied")
    if any(problem.operands[name].contiguous_axis != 3 for name in ("keys", "values")):
        return Plan(schedule, False, "the channels of its caches are not contiguous in memory")
    what = "the launches around it and the hidden part of the cache"
    verdict = weigh(schedule, gains.saved_us[problem.attrs.dtype], what, problem.call_overhead_us)
    return verdict._replace(max_tokens=min(gains.max_tokens, _MOST_TOKENS))
