"""The results of a problem, as the matrices that tiles are laid over."""

from __future__ import annotations

import math
from typing import Any

from opgraft.ir.fused.decode_attention import DecodeAttentionAttrs
from opgraft.ir.fused.gated_mlp import GatedMlpAttrs
from opgraft.ir.fused.linear import LinearAttrs
from opgraft.ir.fused.pointwise_conv import PointwiseConvAttrs
from opgraft.ir.fused.rope import RopeAttrs, tensor_names
from opgraft.lowering.problem import Problem


def result_sizes(problem: Problem[Any], tokens: int) -> list[tuple[int, int]]:
    """The rows and channels of each. A size that is not known counts as 1."""
    attrs = problem.attrs
    shapes = {name: [size or 1 for size in o.shape] for name, o in problem.operands.items()}
    if isinstance(attrs, LinearAttrs):
        layers = zip(attrs.layers, attrs.names, strict=True)
        sizes = [(tokens, shapes[names.weight][1 - layer.in_axis]) for layer, names in layers]
        return sizes[:1] if isinstance(attrs, GatedMlpAttrs) else sizes
    if isinstance(attrs, PointwiseConvAttrs):
        return [(tokens, shapes["weight"][0])]
    if isinstance(attrs, DecodeAttentionAttrs):
        return [(math.prod(shapes["x"][:2]) * tokens, shapes["values"][-1])]
    others = [name for name, _ in tensor_names(attrs)[1:]] if isinstance(attrs, RopeAttrs) else []
    return [
        (tokens, shapes["x"][-1]),
        *((math.prod(shapes[n][:-1]), shapes[n][-1]) for n in others),
    ]


def rows_per_channel(problem: Problem[Any]) -> int:
    """A gated MLP sums a gate row and an up row for each channel of its result."""
    return 2 if isinstance(problem.attrs, GatedMlpAttrs) else 1
