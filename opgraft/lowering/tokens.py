"""Schedules that depend on the token count."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from opgraft.ir.schedule import Variant
from opgraft.lowering.problem import Problem
from opgraft.lowering.rounding import power_of_two_at_least


def by_tokens(
    problem: Problem[Any], variant_for: Callable[[int], Variant], largest: int
) -> tuple[Variant, ...]:
    """The variant for a static count. For a dynamic one, a table of all that differ.

    Counts are rounded up to a power of two, and those past `largest` are treated as that.
    """
    if problem.static_tokens:
        return (variant_for(min(power_of_two_at_least(problem.tokens or 1), largest)),)
    bounds = [1 << power for power in range(largest.bit_length())]
    return table(bounds, [variant_for(bound) for bound in bounds])


def at_each_count(
    problem: Problem[Any], variant_for: Callable[[int], Variant], bounds: Iterable[int]
) -> tuple[Variant, ...]:
    """The same with no rounding. The variant can change only after one of `bounds`."""
    if problem.static_tokens:
        return (variant_for(problem.tokens or 1),)
    counts = sorted({bound for bound in bounds if bound > 0})
    return table(counts, [variant_for(count) for count in counts])


def table(bounds: Sequence[int], variants: Sequence[Variant]) -> tuple[Variant, ...]:
    """Equal neighbours become one row, and the last row takes any count."""
    steps = zip(bounds, variants, variants[1:], strict=False)
    return (
        *(replace(v, max_tokens=bound) for bound, v, after in steps if v != after),
        variants[-1],
    )
