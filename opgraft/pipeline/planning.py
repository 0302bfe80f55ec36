"""`opgraft.plan`: what a target would do with one op, with no model and no device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from opgraft.common.messages import as_json
from opgraft.ir.schedule import Variant
from opgraft.lowering.accumulators import group_sizes
from opgraft.lowering.footprint import footprint
from opgraft.lowering.footprint.base import Extent, Use
from opgraft.lowering.footprint.results import result_sizes
from opgraft.lowering.problem import MATRIX_TILE, VECTOR_BYTES, CannotRun, Problem
from opgraft.lowering.roofline import Roofline, roofline
from opgraft.lowering.rounding import ceil_div
from opgraft.pipeline.lone_ops import LoneFacts, lone_op
from opgraft.pipeline.lower import plan_for, problem_of, select
from opgraft.pipeline.options import Options
from opgraft.targets.schema import BankedTarget, GpuTarget, Target

_RULES = {
    "multiply_sum": "multiply and sum, for few tokens",
    "matrix_units": "matrix units, within the accumulator budget",
    "split_terms": "matrix units, with the input channels split to fill the device",
    "wave_split_k": "wave-split-K",
    "dot_rows": "dot products, within the vector registers",
    "conv_pixels": "a matrix product with a row for each pixel",
    "norm_rows": "whole rows",
    "rotate_rows": "whole rows",
    "rotate_quads": "four channels for each thread",
    "attend": "the queries that share a head of the caches, over a slice of them",
    "lane_split": "the input channels split across lanes",
}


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
    workgroup, grid, uses = footprint(variant, problem, target)
    return Plan(
        *subject,
        True,
        *select(op, plan, options, facts),
        rule=plan.rule or _RULES.get(variant.kernel, variant.kernel),
        kernel=variant.kernel,
        workgroup=workgroup,
        grid=grid,
        params=_params(op.pattern(), variant, problem, target),
        approximation=variant.approximation,
        resources=uses,
        roofline=roofline(op, variant, problem, target),
        notes=notes,
    )


def _params(
    pattern: str, variant: Variant, problem: Problem[Any], target: Target
) -> dict[str, Any]:
    """The variant's own, and those that every plan of its op has, whatever the kernel."""
    params, (rows, channels), x = variant.params, variant.tile, problem.operands["x"]
    inputs, (_, width) = x.shape[-1] or 1, result_sizes(problem, 1)[0]
    threads = target.limits.lanes * params["warps"] if isinstance(target, GpuTarget) else 1
    loads = ceil_div(params.get("depth", 1) * x.element_bytes, threads * VECTOR_BYTES)
    common: dict[str, Any] = {"tile": variant.tile}
    match pattern:
        case "linear" if variant.kernel == "lane_split":
            common |= {"rows_per_wave": channels // params["workgroup_y"], "unroll": 1}
        case "linear":
            common |= {"rows_per_wave": params.get("register_channels", channels), "unroll": loads}
        case "router":
            common = {"tile": (rows, channels, params.get("depth", inputs)), "split_k": 1}
        case "rms_norm" if "chunk" in params:
            steps = ceil_div(inputs, params["chunk"])
            common["elements_per_thread"] = ceil_div(rows * params["chunk"] * steps, threads)
        case "gated_mlp":
            subtile = MATRIX_TILE if variant.kernel == "matrix_units" else 1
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
