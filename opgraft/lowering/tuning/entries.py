"""Puts a tuning file's entries over what the rules plan."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from opgraft.common.messages import figure
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.schedule import Schedule, Variant
from opgraft.lowering.plan import Plan, table
from opgraft.lowering.planners import spaces
from opgraft.lowering.tuning.file import Entry, Tuning, key_of
from opgraft.targets.schema import GpuTarget, Target

TUNED = "tuned entry"
NO_LONGER_LEGAL = "Its tuned schedule is no longer legal"


def tuned(pattern: str, problem: Problem[Any], target: Target, ruled: Plan, tuning: Tuning) -> Plan:
    """An entry counts for exactly its token count. With a dynamic count, each gets its own row."""
    if not tuning.entries:
        return ruled
    stored = entries = tuning.of(key_of(pattern, problem, ruled.schedule, target))
    if problem.static_tokens:
        entries = {tokens: entry for tokens, entry in stored.items() if tokens == problem.tokens}
    variants, faults = {}, {}
    for tokens, entry in entries.items():
        try:
            variants[tokens] = _variant(pattern, entry, problem, ruled.schedule, target)
        except CannotRun as refusal:
            faults[tokens] = str(refusal)

    plan = ruled._replace(schedule=_with_rows(ruled.schedule, variants, problem.static_tokens))
    if faults:
        cause = next(iter(faults.values()))
        plan = plan._replace(caveat=f". {NO_LONGER_LEGAL}: {cause}")
    elif stored and not entries:
        counts = ", ".join(map(str, stored))
        plan = plan._replace(caveat=f". It is tuned only for these token counts: {counts}")
    if problem.tokens in variants or (variants and problem.tokens is None):
        plan = plan._replace(rule=TUNED)

    valid = [e for tokens, e in entries.items() if tokens in variants or e.faster == "original"]
    if not valid or not ruled.can_be_timed:
        return plan
    if problem.static_tokens or problem.node_by_node:
        profitable, reason = _verdict(valid, problem, target)
        return plan._replace(profitable=profitable, reason=reason, max_tokens=None, saved_us=0)
    return plan._replace(timed={e.tokens: _verdict([e], problem, target) for e in valid})


def _variant(
    pattern: str, entry: Entry, problem: Problem[Any], ruled: Schedule, target: Target
) -> Variant:
    name, values = entry.choice.kernel, entry.choice.knobs
    found = spaces(pattern, problem, ruled, entry.tokens, target)
    if not (space := next((space for space in found if space.kernel == name), None)):
        raise CannotRun(f"the kernel {name!r} is ruled out here")
    for key, value in values.items():
        if key not in space.knobs or value not in space.knobs[key].valid:
            raise CannotRun(f"{name} takes no {key!r} of {value}")
    unnamed = {key: knob.off for key, knob in space.knobs.items() if knob.off is not None}
    kernel = space.build(space.start | unnamed | values)
    if fault := kernel.excess(problem, target, entry.tokens):
        raise CannotRun(fault)
    return kernel.variant


def _with_rows(ruled: Schedule, variants: Mapping[int, Variant], static: bool) -> Schedule:
    if not variants or static:
        return replace(ruled, variants=tuple(variants.values()) or ruled.variants)
    edges = {count + offset for count in variants for offset in (-1, 0)}
    bounds = sorted((edges | {v.max_tokens or 0 for v in ruled.variants}) - {0})
    bounds.append(bounds[-1] + 1)
    rows = [variants.get(n) or replace(ruled.variant_for(n), max_tokens=None) for n in bounds]
    return replace(ruled, variants=table(bounds, rows))


def _verdict(entries: list[Entry], problem: Problem[Any], target: Target) -> tuple[bool, str]:
    """One verdict for all of their token counts."""
    first = entries[0]
    if first.original_us is None:
        return (
            first.faster == "opgraft",
            f"tuned: {figure(first.tuned_us)} µs, and the original does not run",
        )
    if len({entry.faster for entry in entries}) > 1:
        ratios = [(entry.original_us or entry.tuned_us) / entry.tuned_us for entry in entries]
        mean = math.prod(ratios) ** (1 / len(ratios))
        return (
            mean > 1,
            f"tuned: {mean:.2f} times the original's speed over {len(ratios)} token counts",
        )
    times = f"{figure(first.tuned_us)} µs against the original's {figure(first.original_us)}"
    times += f", at a token count of {first.tokens}" * (problem.tokens is None)
    if first.faster == "original":
        return False, f"tuned: the original is faster, with ours at {times}"
    # A GPU's times are of the device alone.
    cost = problem.call_overhead_us if isinstance(target, GpuTarget) else 0
    if cost and first.original_us - first.tuned_us <= cost:
        return False, f"tuned: {times}, which does not repay the {cost:g} µs that a call costs"
    return True, f"tuned: {times}"
