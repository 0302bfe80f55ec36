"""The places where a pattern was found, or nearly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec
from xdsl.dialects.builtin import ModuleOp

from opgraft.ir.fused import FusedOp
from opgraft.ir.host import Host, Location
from opgraft.ir.module import ops_of
from opgraft.ir.op import Op, Remark
from opgraft.ir.schedule import Schedule


class Site(msgspec.Struct, frozen=True):
    pattern: str
    location: str
    """The module path and the source line: `layers.0.mlp.up_proj (modeling_llama.py:184)`."""
    fused: bool
    reason: str
    schedule: Schedule | None
    problem: str | None
    """Its operands. None for a near miss, which is listed but not counted as found."""
    launch: str = ""
    """All that its kernel computes, if that is more than this site."""

    @property
    def verdict(self) -> str:
        return "grafted" if self.fused else "left" if self.problem else "near miss"


def sites_of(module: ModuleOp, host: Host, disabled: Collection[str]) -> list[Site]:
    def site(op: Op[Any], remark: Remark) -> Site:
        schedule = None if remark.pattern in disabled else op.schedule
        return Site(
            pattern=remark.pattern,
            location=str(host.locate(remark.at) if remark.at else Location()),
            fused=schedule is not None,
            reason=remark.reason,
            schedule=schedule,
            problem=remark.problem,
            launch=_launch(op) if schedule and isinstance(op, FusedOp) else "",
        )

    return [site(op, remark) for op in ops_of(module) for remark in op.remarks or ()]


def _launch(op: FusedOp[Any]) -> str:
    counts = Counter(remark.pattern for remark in op.site_remarks())
    sites = " + ".join(f"{count} {name}".removeprefix("1 ") for name, count in counts.items())
    if extras := op.extras():
        return f"{sites}, with {extras}"
    return sites if counts.total() > 1 else ""
