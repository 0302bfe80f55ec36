"""A pointwise convolution as a linear layer on its pixels, for every family of kernels."""

from __future__ import annotations

from collections.abc import Mapping

from opgraft.ir.fused.epilogue import operand_names
from opgraft.ir.fused.linear import Layer, LayerNames
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.kernels.strided import Strided, with_shared_rows


def as_layer(attrs: PointwiseConvAttrs) -> tuple[Layer, LayerNames]:
    layer = Layer(attrs.dtype, "out_in", attrs.bias, epilogue=attrs.epilogue)
    bias = "bias" if attrs.bias else None
    return layer, LayerNames("weight", bias, operand_names(attrs.epilogue), "out")


def as_product(tensors: Mapping[str, Strided]) -> dict[str, Strided]:
    """Images get a row for each pixel, and the weight is [out, in]. Vectors stay as they are."""
    weight = tensors["weight"]
    images = [
        "out",
        *(n for n, t in tensors.items() if len(t.shape) > 1 and n not in ("weight", "out")),
    ]
    rows = with_shared_rows(*(tensors[name].with_channels_last(1) for name in images))
    matrix = Strided(weight.dtype, weight.shape[:2], weight.strides[:2])
    return {**tensors, **dict(zip(images, rows, strict=True)), "weight": matrix}
