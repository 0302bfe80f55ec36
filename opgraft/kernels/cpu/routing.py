from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from opgraft.declarations.routing import CpuRouting
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.routing import RoutingAttrs, RoutingStep
from opgraft.kernels.cpu.instance import Call, Instance, tensor


def instantiate(
    attrs: RoutingAttrs, kernel: CpuRouting, matrices: Mapping[str, Matrix]
) -> Instance:
    def step(own: RoutingStep) -> Call:
        least = -math.inf if own.least is None else own.least
        scales = tensor(matrices, "scales") if own.kind == "scale_each" else None
        return Call(f"routing_step<Routed::{own.kind}, {own.dtype}>", [own.number, least, scales])

    def steps(some: Sequence[RoutingStep]) -> Call:
        return Call("routing_steps", [*map(step, some)])

    bias = attrs.bias and Call(f"choice_bias<{attrs.bias}>", [tensor(matrices, "bias")])
    limiting = None
    if limit := attrs.limit:
        function = f"group_limit<{limit.groups.count}, {limit.kept}, {limit.best}, {limit.dtype}>"
        limiting = Call(
            function, [-math.inf if limit.groups.number is None else limit.groups.number]
        )
    x, ids, weights = (tensor(matrices, name) for name in ("x", "ids", "weights"))
    arguments = [x, steps(attrs.scoring), bias, limiting, steps(attrs.weighting), ids, weights]
    return Instance("routing.h", kernel, arguments, {"takes_choice": attrs.takes_choice})
