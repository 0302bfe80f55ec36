from __future__ import annotations

from collections.abc import Mapping

from opgraft.declarations.linear.cpu import BlockPanels, CpuLinear, DotRows
from opgraft.ir.fused.linear import GatedMlpAttrs, Layer, LayerNames, LinearAttrs
from opgraft.ir.weights import DENSE, Weight
from opgraft.kernels.cpu.instance import Call, Instance, Tensor, epilogue, tensor
from opgraft.kernels.cpu.rms_norm import norm
from opgraft.kernels.views import Matrix


def instantiate(attrs: LinearAttrs, kernel: CpuLinear, matrices: Mapping[str, Matrix]) -> Instance:
    weights = attrs.weights({name: Tensor(name, view) for name, view in matrices.items()})

    def built(layer: Layer, names: LayerNames, weight: Weight[Tensor]) -> Call:
        view = _loader(weight, kernel)
        steps = epilogue(layer.epilogue, names.steps, matrices)
        operands = [view, tensor(matrices, names.addend), layer.alpha, layer.beta, steps]
        return Call(f"layer<{layer.dtype}>", operands)

    layers = [built(*own) for own in zip(attrs.layers, attrs.names, weights, strict=True)]
    outs = [tensor(matrices, names.out) for names in attrs.names]
    if isinstance(attrs, GatedMlpAttrs):
        results = [Call("gated", [*layers, outs[0]])]
    else:
        results = [Call("plain", pair) for pair in zip(layers, outs, strict=True)]
    prologue = norm(attrs.norm, matrices, "norm_") if attrs.norm else None
    dense_bf16 = all((weight.format, weight.dtype) == (DENSE, "bf16") for weight in weights)
    all_bf16 = dense_bf16 and (attrs.norm or matrices["x"]).dtype == "bf16"
    arguments = [tensor(matrices, "x"), prologue, *results]
    return Instance("linear.h", kernel, arguments, {"all_bf16": int(all_bf16)})


def _loader(weight: Weight[Tensor], kernel: CpuLinear) -> Tensor | Call:
    """As a type of weights.h, which has a function of each format's tag that takes its parts."""
    if weight.format != DENSE:
        return Call(weight.format.tag, weight.parts)
    if isinstance(kernel, BlockPanels):
        return Call("out_in" if weight.in_axis else "in_out", weight.parts)
    ((name, view),) = weight.parts
    assert isinstance(view, Matrix)
    return Tensor(name, view if weight.in_axis == isinstance(kernel, DotRows) else view.transposed)
