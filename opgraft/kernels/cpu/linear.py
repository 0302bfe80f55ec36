from __future__ import annotations

from collections.abc import Mapping

from opgraft.ir.fused.gated_mlp import GatedMlpAttrs
from opgraft.ir.fused.linear import Layer, LayerNames, LinearAttrs
from opgraft.ir.schedule import Variant
from opgraft.kernels.cpu.epilogue import epilogue
from opgraft.kernels.cpu.instance import Call, Instance, Tensor, tensor
from opgraft.kernels.cpu.rms_norm import norm
from opgraft.kernels.views import Matrix


def instantiate(attrs: LinearAttrs, variant: Variant, matrices: Mapping[str, Matrix]) -> Instance:
    """A packed weight has a row for each panel."""

    def weight_for(layer: Layer, name: str) -> Tensor | Call:
        weight = matrices[name]
        if variant.params.get("packed"):
            return Call(f"packed<{variant.params['panel_channels']}>", [Tensor(name, weight)])
        if variant.kernel == "block_panels":
            return Call(layer.weight_axes, [Tensor(name, weight)])
        kernel_axes = "out_in" if variant.kernel == "dot_rows" else "in_out"
        return Tensor(name, weight if layer.weight_axes == kernel_axes else weight.transposed)

    def built(layer: Layer, names: LayerNames) -> Call:
        view = weight_for(layer, names.weight)
        steps = epilogue(layer.epilogue, names.steps, matrices)
        operands = [view, tensor(matrices, names.addend), layer.alpha, layer.beta, steps]
        return Call(f"layer<{layer.dtype}>", operands)

    layers = [built(*pair) for pair in zip(attrs.layers, attrs.names, strict=True)]
    outs = [tensor(matrices, names.out) for names in attrs.names]
    if isinstance(attrs, GatedMlpAttrs):
        results = [Call("gated", [*layers, outs[0]])]
    else:
        results = [Call("plain", pair) for pair in zip(layers, outs, strict=True)]
    prologue = norm(attrs.norm, matrices, "norm_") if attrs.norm else None
    dtypes = {matrices[names.weight].dtype for names in attrs.names}
    all_bf16 = dtypes | {(attrs.norm or matrices["x"]).dtype} == {"bf16"}
    arguments = [tensor(matrices, "x"), prologue, *results]
    return Instance("linear.h", variant, arguments, {"all_bf16": int(all_bf16)})
