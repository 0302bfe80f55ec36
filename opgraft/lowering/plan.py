"""What planners share: their answer, tables by token count, and register and thread budgets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from opgraft.common.rounding import power_of_two_at_least, power_of_two_at_most
from opgraft.declarations.kernel import Kernel
from opgraft.declarations.problem import Problem
from opgraft.ir.schedule import Schedule, Variant
from opgraft.targets.schema import GpuLimits
from opgraft.targets.schema.vulkan import VulkanLimits

TASKS_PER_CORE = 8
"""With this many, it hardly matters that they cannot be shared out evenly."""
_MOST_WARPS = 16
"""More would leave each thread too few registers."""


class Plan(NamedTuple):
    """A schedule that can run the problem, and whether it should."""

    schedule: Schedule
    profitable: bool
    reason: str
    max_tokens: int | None = None
    """It is profitable only in calls with at most this many tokens."""
    rule: str = ""
    """Its name, if it is not the general one of the kernel."""
    can_be_timed: bool = True
    """Whether timing the op alone shows if it is profitable, or its neighbours decide that."""
    timed: Mapping[int, tuple[bool, str]] = {}
    """For a dynamic count: at each count with a tuned entry, whether it is profitable and why."""
    caveat: str = ""
    """To be added to any reason that is given for it."""
    saved_us: float = 0
    """The estimate that made it profitable, less the cost of its call."""

    def is_profitable_at(self, tokens: int) -> bool:
        return self.profitable and (self.max_tokens is None or tokens <= self.max_tokens)


def cost_benefit(schedule: Schedule, saved_us: float, what: str, call_overhead_us: float) -> Plan:
    """A plan that is profitable if `what` saves more time than its call costs."""
    gains = saved_us > call_overhead_us
    cost = f"{'more' if gains else 'no more'} than the {call_overhead_us:g} µs that a call costs"
    saving = f"estimated to save {f'{cost},' if call_overhead_us else 'time'}"
    reason = f"{saving if saved_us else 'no time saved'} on {what}"
    return Plan(schedule, gains, reason, saved_us=max(saved_us - call_overhead_us, 0))


def left_to_merge(schedule: Schedule, problem: Problem[Any]) -> Plan:
    reason = f"{problem.framework} can merge it with its neighbours into one kernel"
    return Plan(schedule, False, reason, can_be_timed=False)


def against_nodes(
    schedule: Schedule, profitable: bool, gain: str = "one node and one pass over memory do it all"
) -> Plan:
    """For a host that runs node by node. The descriptor says which ops are profitable."""
    reason = gain if profitable else "onnxruntime's own nodes are as fast on this target"
    return Plan(schedule, profitable, reason)


def only(kernel: Kernel) -> Schedule:
    return Schedule(kernel.family, (kernel.variant,))


def for_any_count(problem: Problem[Any], kernels: Sequence[tuple[int | None, Kernel]]) -> Schedule:
    """Each kernel comes after the most tokens that it is for."""
    schedule = Schedule("cpu", tuple(replace(k.variant, max_tokens=most) for most, k in kernels))
    if not problem.static_tokens or problem.tokens is None:
        return schedule
    return Schedule("cpu", (replace(schedule.variant_for(problem.tokens), max_tokens=None),))


def by_tokens(problem: Problem[Any], choose: Callable[[int], Kernel], largest: int) -> Schedule:
    """Counts are rounded up to a power of two, and those past `largest` are treated as that."""

    def rounded(tokens: int) -> Kernel:
        return choose(min(power_of_two_at_least(tokens), largest))

    return at_each_count(problem, rounded, (1 << power for power in range(largest.bit_length())))


def at_each_count(
    problem: Problem[Any], choose: Callable[[int], Kernel], bounds: Iterable[int]
) -> Schedule:
    """For a dynamic count, a table of kernels. The choice changes only after one of `bounds`."""
    counts = [problem.tokens or 1] if problem.static_tokens else sorted({*bounds} - {0})
    kernels = [*map(choose, counts)]
    return Schedule(kernels[0].family, table(counts, [kernel.variant for kernel in kernels]))


def table(bounds: Sequence[int], variants: Sequence[Variant]) -> tuple[Variant, ...]:
    """Equal neighbours become one row, and the last row takes any count."""
    steps = zip(bounds, variants, variants[1:], strict=False)
    return (
        *(replace(v, max_tokens=bound) for bound, v, after in steps if v != after),
        variants[-1],
    )


def group_width(budget: int, subtiles: int) -> int:
    """How many channel tiles fit beside each other in a `budget` of registers or matrix tiles.

    Each pair of a token subtile and a channel tile holds one accumulator for a whole contraction.
    A group is finished before the next starts, so each weight is read once.
    """
    return max(1, budget // subtiles)


def group_sizes(tiles: int, width: int) -> list[int]:
    """Consecutive groups of `width` channel tiles. The last may be shorter."""
    return [width] * (tiles // width) + ([tiles % width] if tiles % width else [])


def threads_within(wanted: int, limits: VulkanLimits) -> int:
    """A power of two that fits along x."""
    return power_of_two_at_most(min(wanted, limits.threads_per_workgroup, limits.workgroup_size[0]))


def dispatch_limits(limits: VulkanLimits, axis: int = 0) -> dict[str, Any]:
    """The parameters that every shader has. `axis` is that along which its workgroups run."""
    return {"max_workgroups": limits.safe_counts[axis], "buffer_bytes": limits.safe_buffer_bytes}


def warps_within(wanted: float, limits: GpuLimits) -> int:
    return power_of_two_at_most(
        min(wanted, limits.threads_per_workgroup / limits.lanes, _MOST_WARPS)
    )
