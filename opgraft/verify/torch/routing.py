"""The choices of a grafted `routing`, which takes either side of a tie."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opgraft.hosts.fx.emitter import emit
from opgraft.hosts.fx.internals import OpOverload
from opgraft.hosts.fx.types import TORCH_DTYPES
from opgraft.ir import core
from opgraft.ir.fused.routing import Routing
from opgraft.runtime import specs
from opgraft.runtime.specs import Tensors
from opgraft.verify.choices import Choices, ForcedChoices, Taken
from opgraft.verify.compare import Array
from opgraft.verify.torch.discontinuous import chosen
from opgraft.verify.torch.float64 import EagerRun, array_of, call_in_float64

_ROUNDINGS = 4
"""By so many, a kernel's score for a group may differ from its expansion's."""


def taken_by(operands: Tensors, spec: str, ids: torch.Tensor) -> list[Taken]:
    """Each top-k of a call that gave these ids. In a near tie, a group that has one was kept."""
    op = specs.checked_op(Routing, specs.decode(Routing, spec)[0], specs.layouts_of(operands))
    values: dict[object, Any] = dict(zip(op.operands, operands, strict=True))
    taken = []
    with op.expanded() as (steps, results):
        for step in steps:
            given = ranked = [values[value] for value in step.operands]
            if isinstance(step, core.TopK) and any(
                isinstance(use.operation, core.KeepGroups) for use in step.result.uses
            ):
                totals, size = given[0], operands[0].shape[-1] // given[0].shape[-1]
                unit = torch.finfo(TORCH_DTYPES[op.attrs.limit.dtype]).eps
                groups = (ids // size).clamp(0, totals.shape[-1] - 1)
                lead = torch.zeros_like(totals).scatter(-1, groups, _ROUNDINGS * unit)
                ranked = [torch.where(lead > 0, totals + lead * totals.abs(), totals)]
            values[step.result] = result = emit(step, ranked, operator.call, int)
            if isinstance(step, core.TopK):
                picks = ids if step.result is results[0] else result
                taken.append(Taken(array_of(picks), array_of(given[0])))
    return taken


def on_our_side(
    original: GraphModule, inputs: Sequence[Any], taken: Sequence[Taken]
) -> tuple[list[Array], list[Array]]:
    """Its results, and those in float64, with our choices wherever its own scores allow them."""

    def run(choices: Choices, call: Any) -> list[Array]:
        class Choosing(EagerRun):
            def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = call(target, *args, **kwargs)
                is_op = isinstance(target, OpOverload)
                return chosen(target, args, kwargs, result, choices) if is_op else result

        return Choosing(original).arrays(inputs)

    run(own := Choices(), operator.call)
    run(wide := Choices(like=own), call_in_float64)
    forced = ForcedChoices(own, wide, taken, [])
    return run(forced, operator.call), run(Choices(like=forced), call_in_float64)


def wrong_experts(ours: Array, allowed: Array) -> str | None:
    ours, allowed = (ids.reshape(-1, ids.shape[-1]) for ids in (ours, allowed))
    if not (wrong := (ours != allowed).any(-1)).any():
        return None
    token = int(wrong.argmax())
    return (
        f"{wrong.sum()} of its tokens have other experts, and not for a tie. Token {token} has "
        f"{ours[token].tolist()}, and in the original {allowed[token].tolist()}"
    )
