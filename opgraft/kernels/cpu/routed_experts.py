from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opgraft.declarations.linear.cpu import DotRows
from opgraft.declarations.problem import Sizes
from opgraft.declarations.routed_experts import CpuExperts, Mixture
from opgraft.declarations.views import Strided
from opgraft.ir.fused.epilogue import operand_names
from opgraft.ir.fused.routed_experts import RoutedExpertsAttrs
from opgraft.ir.weights import DENSE
from opgraft.kernels.cpu.instance import Argument, Call, Instance, Tensor, epilogue, tensor
from opgraft.kernels.cpu.quantised import weights_of
from opgraft.kernels.cpu.rms_norm import norm


def instantiate(
    attrs: RoutedExpertsAttrs, kernel: CpuExperts, views: Mapping[str, Any]
) -> Instance:
    orders, stacks = list[Argument](), list[Argument]()
    is_dense = attrs.layers[0].format == DENSE
    for is_down, linear in enumerate((attrs.first, attrs.down)):
        parts = {theirs: Tensor(n, views[n]) for theirs, n in attrs.parts_of(bool(is_down)).items()}
        weights = linear.weights(parts)
        if is_dense:
            in_axis = int(kernel.kind is DotRows)
            stacks += (
                _stack(weight.parts[0], turned=weight.in_axis != in_axis) for weight in weights
            )
        else:
            order, calls = weights_of(weights, kernel.first)
            orders, stacks = orders + order, [*stacks, *calls]
    if attrs.interleaved:
        stacks.insert(1, None)

    def layer(dtype: str, stack: Argument, bias: str | None, steps: Call) -> Call:
        return Call(f"layer<{dtype}>", [stack, tensor(views, bias), 1, 1, steps])

    layers: list[Argument] = [
        layer(own.dtype, stack, names.addend, epilogue(own.epilogue, names.steps, views))
        for own, names, stack in zip(attrs.layers, attrs.names, stacks, strict=True)
    ]
    steps = epilogue(attrs.epilogue, operand_names(attrs.epilogue), views)
    routes = [tensor(views, name) for name in ("ids", "routing_weights")]
    arguments = [
        *orders,
        Call(attrs.inner_dtype, []),
        tensor(views, "x"),
        norm(attrs.norm, views, "norm_") if attrs.norm else None,
        Call(f"routes<Outside::{attrs.outside}>", routes),
        *(layers if len(layers) == 3 else [layers[0], None, layers[1]]),
        layer(attrs.dtype, None, None, steps),
        tensor(views, "out"),
    ]
    dtypes = {attrs.first.activation_dtype(views["x"].dtype), attrs.inner_dtype}
    dtypes |= {views[names.weight].dtype for names in attrs.names}
    constants = {
        "all_bf16": is_dense and dtypes == {"bf16"},
        "experts": attrs.experts,
        "inner": Mixture.of(Sizes.of(attrs, views, 1)).inner,
        "interleaved": attrs.interleaved,
        "weighs_input": attrs.weighs_input,
    }
    header = "routed_experts.h" if is_dense else "quantised_experts.h"
    return Instance(header, kernel, arguments, constants)


def _stack(stored: Tensor, turned: bool) -> Tensor:
    """With each matrix as its kernel reads it."""
    assert isinstance(stored.view, Strided)
    return stored._replace(view=stored.view.with_channels_last(1)) if turned else stored
