"""What the tuner needs from a host."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from opgraft.declarations.kernel import Space
from opgraft.declarations.problem import Problem
from opgraft.ir.fused import FusedOp
from opgraft.ir.schedule import Variant
from opgraft.lowering.plan import Plan
from opgraft.lowering.planners import spaces
from opgraft.lowering.tuning.file import Key, key_of
from opgraft.targets.schema import GpuTarget, Target
from opgraft.verify.compare import Array

Timer = Callable[[], float]
"""Each call measures the seconds that one run takes."""

_STREAMED_BYTES = 256e6
"""For a device whose cache size is not known."""
_MOST_COPIES = 64
_LEAST_SECONDS = 2e-3
"""Of one measurement."""


class Reference(NamedTuple):
    original: Array
    exact: Array
    """The original, in float64."""


class Bench(Protocol):
    """One site, cut out of its model, with operands."""

    device: str
    builders: int
    """How many kernels can be built at once."""
    references: Sequence[Reference]

    def build(self, variant: Variant) -> object: ...

    def results(self, variant: Variant) -> Sequence[Array]:
        """An element that the kernel does not write must not keep an earlier result."""

    def timer(self, variant: Variant) -> Timer:
        """Of the kernel alone."""

    def host_timer(self, variant: Variant | None) -> Timer | None:
        """Of all that the host would run with this variant, or with none: the original."""


@dataclass(frozen=True)
class Site:
    op: FusedOp[Any]
    problem: Problem[Any]
    untuned: Plan
    tokens: int
    target: Target
    is_on_its_device: bool
    """Whether this machine reports all that the target's `detect` lists."""
    location: str
    bench: Callable[[int], contextlib.AbstractContextManager[Bench]]
    """Takes the number of copies of the operands to cycle through."""

    @property
    def key(self) -> Key:
        return key_of(self.op.pattern(), self.problem, self.untuned.schedule, self.target)

    @property
    def spaces(self) -> list[Space]:
        pattern, untuned = self.op.pattern(), self.untuned.schedule
        return spaces(pattern, self.problem, untuned, self.tokens, self.target)

    @property
    def operand_bytes(self) -> int:
        operands = self.problem.stored_as(self.untuned.schedule.storage).operands.values()
        return sum(o.element_bytes * math.prod(filter(None, o.shape)) for o in operands)

    def copies(self, model_bytes: int) -> int:
        """A site finds its weights in the cache only if the whole model stays there."""
        cache = self.target.limits.cache_bytes if isinstance(self.target, GpuTarget) else None
        streamed = min(4 * cache if cache else _STREAMED_BYTES, model_bytes)
        return min(math.ceil(streamed / self.operand_bytes), _MOST_COPIES)


def clock_timer(work: Callable[[], object], runs: int) -> Timer:
    """`work` makes so many `runs`, and has finished them when it returns."""

    def seconds(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - start) / repeats

    work()
    repeats = math.ceil(_LEAST_SECONDS / seconds(1))
    return lambda: seconds(repeats) / runs
