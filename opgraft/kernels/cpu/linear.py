from __future__ import annotations

from collections.abc import Mapping, Sequence

from opgraft.declarations.linear.cpu import (
    AddCodes,
    BlockPanels,
    CpuLinear,
    DotCodes,
    DotRows,
    Int8Panels,
    Int8Rows,
)
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.linear import GatedMlpAttrs, Layer, LayerNames, LinearAttrs
from opgraft.ir.weights import DENSE, Quantised, Weight
from opgraft.kernels.cpu.instance import Call, Instance, Tensor, epilogue, tensor
from opgraft.kernels.cpu.quantised import in_rows, weights_of
from opgraft.kernels.cpu.rms_norm import norm


def instantiate(attrs: LinearAttrs, kernel: CpuLinear, matrices: Mapping[str, Matrix]) -> Instance:
    weights = attrs.weights({name: Tensor(name, view) for name, view in matrices.items()})

    views: Sequence[Tensor | Call]
    constants: dict[str, int] = {}
    if type(kernel) is DotCodes or isinstance(kernel, AddCodes):
        header, (leading, views) = "quantised.h", weights_of(weights, kernel)
    elif isinstance(weights[0].format, Quantised):
        one_scale = attrs.layers[0].quantizes_x
        (rows, *_), views = in_rows(weights, kernel, by_outputs=one_scale)
        header, leading = "quantised.h", []
        if isinstance(kernel, Int8Panels | Int8Rows):
            header, constants = "int8.h", {"one_scale": one_scale, "in_features": rows.inputs}
            constants |= {"run": rows.run, "bits": rows.bits, "zero": rows.zero}
    else:
        header, leading, views = "linear.h", [], [_loader(weight, kernel) for weight in weights]

    def built(layer: Layer, names: LayerNames, view: Tensor | Call) -> Call:
        steps = epilogue(layer.epilogue, names.steps, matrices)
        operands = [view, tensor(matrices, names.addend), layer.alpha, layer.beta, steps]
        call, scale = Call(f"layer<{layer.dtype}>", operands), tensor(matrices, names.token_scale)
        return Call("by_token", [call, scale]) if scale else call

    layers = [built(*own) for own in zip(attrs.layers, attrs.names, views, strict=True)]
    outs = [tensor(matrices, names.out) for names in attrs.names]
    if isinstance(attrs, GatedMlpAttrs):
        results = [Call("gated", [*layers, outs[0]])]
    else:
        results = [Call("plain", pair) for pair in zip(layers, outs, strict=True)]
    prologue = norm(attrs.norm, matrices, "norm_") if attrs.norm else None
    if attrs.shared_norm:
        shared = norm(attrs.shared_norm, matrices, "shared_norm_")
        prologue = Call("shared_norm", [shared, tensor(matrices, "normed"), prologue])
    dense_bf16 = all((weight.format, weight.dtype) == (DENSE, "bf16") for weight in weights)
    all_bf16 = dense_bf16 and attrs.activation_dtype(matrices["x"].dtype) == "bf16"
    arguments = [*leading, tensor(matrices, "x"), prologue, *results]
    return Instance(header, kernel, arguments, {"all_bf16": all_bf16, **constants})


def _loader(weight: Weight[Tensor], kernel: CpuLinear) -> Tensor | Call:
    """As a type of weights.h, which has a function of each format's tag that takes its parts."""
    if weight.format != DENSE:
        return Call(weight.format.tag, weight.parts)
    if isinstance(kernel, BlockPanels):
        return Call("out_in" if weight.in_axis else "in_out", weight.parts)
    ((name, view),) = weight.parts
    assert isinstance(view, Matrix)
    return Tensor(name, view if weight.in_axis == isinstance(kernel, DotRows) else view.transposed)
