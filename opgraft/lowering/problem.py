"""What a planner is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple

from opgraft.ir.host import Constant
from opgraft.ir.op import AttrsT
from opgraft.ir.schedule import Schedule
from opgraft.ir.types import element_bytes
from opgraft.lowering.rounding import power_of_two_at_most
from opgraft.targets.schema import GpuLimits

VECTOR_BYTES = 16
"""The widest load of one GPU thread."""
MATRIX_TILE = 16
"""The shortest side of a product on matrix units."""
_MOST_WARPS = 16
"""More would leave each thread too few registers."""


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...]
    """As it was traced. None is a size that depends on data."""
    static: bool
    contiguous_axis: int | None
    is_complex: bool = False
    """Whether it is a part of a complex tensor."""
    constant: Constant | None = None

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.dtype)


@dataclass(frozen=True)
class Problem(Generic[AttrsT]):
    """Sizes only tune a schedule. It must be right at any others, too."""

    attrs: AttrsT
    operands: Mapping[str, Operand]
    tokens: int | None
    """As it was traced. None if it depends on data."""
    static_tokens: bool
    call_overhead_us: float
    stands_alone: bool
    """Whether the host could not have merged the op into a neighbour's kernel."""
    may_approximate: bool = True
    node_by_node: bool = False
    """Whether the host merges little, and cannot fall back on its own kernel at some sizes."""
    max_compute_units: int | None = None
    """The caller's cap on a persistent grid."""
    copies_to_update: bool = False


class Plan(NamedTuple):
    """A schedule that can run the problem, and whether it should."""

    schedule: Schedule
    profitable: bool
    reason: str
    max_tokens: int | None = None
    """It pays only in calls with at most this many tokens."""
    rule: str = ""
    """Its name, if it is not the general one of the kernel."""
    can_be_timed: bool = True
    """Whether timing the op alone shows if it pays, or its neighbours in the host decide that."""
    timed: Mapping[int, tuple[bool, str]] = {}
    """For a dynamic count: at each count that has a tuned entry, whether it pays and why."""
    caveat: str = ""
    """To be added to any reason that is given for it."""

    def is_profitable_at(self, tokens: int) -> bool:
        return self.profitable and (self.max_tokens is None or tokens <= self.max_tokens)


class CannotRun(Exception):
    """No kernel of the target runs the problem. The message says why, to the user."""


def weigh(schedule: Schedule, saved_us: float, what: str, call_overhead_us: float) -> Plan:
    """A plan that pays if `what` saves more time than its call costs."""
    profitable = saved_us > call_overhead_us
    cost = (
        f"{'more' if profitable else 'no more'} than the {call_overhead_us:g} us that a call costs"
    )
    saving = f"about {float(f'{saved_us:.2g}'):g} us saved" if saved_us else "no time saved"
    return Plan(
        schedule, profitable, f"{saving} on {what}" + (f", {cost}" if call_overhead_us else "")
    )


def left_to_merge(schedule: Schedule) -> Plan:
    reason = "the host can merge it with its neighbours into one kernel"
    return Plan(schedule, False, reason, can_be_timed=False)


def against_nodes(schedule: Schedule, profitable: bool, gain: str) -> Plan:
    """For a host that runs node by node. The descriptor says which ops pay."""
    return Plan(
        schedule,
        profitable,
        gain if profitable else "the host's own nodes are as fast on this target",
    )


def warps_within(wanted: float, limits: GpuLimits) -> int:
    return power_of_two_at_most(
        min(wanted, limits.threads_per_workgroup / limits.lanes, _MOST_WARPS)
    )
