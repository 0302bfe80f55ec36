"""`opgraft.plan`: what a target would do with one op, with no model and no device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from opgraft.common.messages import as_json
from opgraft.common.rounding import ceil_div
from opgraft.declarations.families import MATRIX_TILE, VECTOR_BYTES
from opgraft.declarations.kernel import Extent, Kernel, Use, kernel_for
from opgraft.declarations.linear import LaneSplit
from opgraft.declarations.linear.triton import Gemm
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.lowering.limits import group_sizes
from opgraft.lowering.roofline import Roofline, roofline
from opgraft.pipeline.lone_ops import LoneFacts, lone_op
from opgraft.pipeline.lower import plan_for, problem_of, select
from opgraft.pipeline.options import Options
from opgraft.targets.schema import BankedTarget, GpuTarget, Target


class Plan(msgspec.Struct, frozen=True):
    """The schedule of an op that is legal is given even if it is not selected."""

    op: str
    problem: str
    target: str
    legal: bool
    """Whether a kernel can run it."""
    selected: bool
    """Whether the policy would graft it."""
    reason: str
    rule: str | None = None
    kernel: str | None = None
    workgroup: Extent | None = None
    grid: Extent | None = None
    """In workgroups."""
    params: dict[str, Any] = {}
    approximation: str = ""
    resources: list[Use] = []
    roofline: Roofline | None = None
    notes: list[str] = []
    format: Literal[1] = 1

    def to_json(self) -> str:
        return as_json(self)

    def __str__(self) -> str:
        verdict = "selected" if self.selected else "not selected" if self.legal else "cannot run"
        head = [f"{self.op} on {self.target}: {self.problem}", f"{verdict}: {self.reason}"]
        rows = [f"  {label:13} {text}" for label, text in self._rows()] if self.legal else []
        return "\n".join([*head, *self.notes, *rows])

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield from (("rule", str(self.rule)), ("kernel", str(self.kernel)))
        yield from (("workgroup", _text(self.workgroup)), ("grid", _text(self.grid)))
        yield "params", ", ".join(f"{name} {_text(value)}" for name, value in self.params.items())
        if self.approximation:
            yield "approximation", self.approximation
        for index, use in enumerate(self.resources):
            limit = "(no limit is known)" if use.limit is None else f"of {use.limit}"
            yield "" if index else "uses", f"{use.resource}: {use.used} {limit}"
        if not (floor := self.roofline):
            yield "roofline", "none: the descriptor has no peak rates"
            return
        yield "roofline", f"at least {floor.least_us:.3g} us, bound by {floor.bound}"
        yield "", f"{floor.bytes / 1e6:.3g} MB: {_time(floor.memory_us)}"
        yield "", f"{floor.operations / 1e9:.3g} GFLOP: {_time(floor.arithmetic_us)}"


def plan_on(
    target: Target, pattern: str, sizes: dict[str, Any], options: Options, cuda_graphs: bool
) -> Plan:
    op, facts = lone_op(pattern, sizes), LoneFacts(cuda_graphs)
    problem, notes = problem_of(op, target, options, facts), options.tuning.notes(target)
    subject = (op.pattern(), op.describe(), target.name)
    try:
        plan = plan_for(op, problem, target, options.tuning)
    except CannotRun as refusal:
        return Plan(*subject, False, False, str(refusal), notes=notes)
    variant = plan.schedule.variant_for(problem.tokens or 0)
    kernel = kernel_for(target.kernels, op.pattern(), variant)
    return Plan(
        *subject,
        True,
        *select(op, plan, options, facts),
        rule=plan.rule or kernel.rule or kernel.name,
        kernel=kernel.name,
        workgroup=kernel.workgroup(target),
        grid=kernel.grid(problem.sizes),
        params=_params(op.pattern(), kernel, problem, target),
        approximation=kernel.approximation,
        resources=kernel.resources(problem, target),
        roofline=roofline(op, kernel, problem, target),
        notes=notes,
    )


def _params(pattern: str, kernel: Kernel, problem: Problem[Any], target: Target) -> dict[str, Any]:
    """The kernel's own, and those that every plan of its op has, whatever the kernel."""
    params, (rows, channels), x = kernel.variant.params, kernel.tile, problem.operands["x"]
    inputs, (_, width) = x.shape[-1] or 1, kernel.results(problem.sizes)[0]
    threads = target.limits.lanes * params["warps"] if isinstance(target, GpuTarget) else 1
    loads = ceil_div(params.get("depth", 1) * x.element_bytes, threads * VECTOR_BYTES)
    common: dict[str, Any] = {"tile": kernel.tile}
    match pattern:
        case "linear" if isinstance(kernel, LaneSplit):
            common |= {"rows_per_wave": channels // kernel.workgroup_y, "unroll": 1}
        case "linear":
            common |= {"rows_per_wave": params.get("register_channels", channels), "unroll": loads}
        case "router":
            common = {"tile": (rows, channels, params.get("depth", inputs)), "split_k": 1}
        case "rms_norm" if "chunk" in params:
            steps = ceil_div(inputs, params["chunk"])
            common["elements_per_thread"] = ceil_div(rows * params["chunk"] * steps, threads)
        case "gated_mlp":
            subtile = MATRIX_TILE if isinstance(kernel, Gemm) else 1
            bank = target.limits.bank_values if isinstance(target, BankedTarget) else 1
            groups = group_sizes(ceil_div(width, bank), channels // bank)
            common |= {"subtiles": rows // subtile, "groups": groups}
    return common | params


def _text(value: Any) -> str:
    if isinstance(value, list):
        runs = [(size, len(list(run))) for size, run in itertools.groupby(value)]
        parts = (
            f"{count} of {size}" if count > 8 else ", ".join([str(size)] * count)
            for size, count in runs
        )
        return f"[{', '.join(parts)}]"
    return " x ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _time(microseconds: float | None) -> str:
    return "the rate is not known" if microseconds is None else f"{microseconds:.3g} us"
