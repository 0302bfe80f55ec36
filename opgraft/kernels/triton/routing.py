"""A workgroup chooses one token's experts. Its scores lie as [groups, experts of a group]."""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from opgraft.declarations.problem import Sizes
from opgraft.declarations.routing import TritonRouting
from opgraft.declarations.views import Matrix
from opgraft.ir.fused.routing import RoutingAttrs, RoutingStep
from opgraft.kernels.triton.common import await_operands, narrow, round_as
from opgraft.kernels.triton.instance import Instance

_TAKEN = tl.constexpr(-(2**31))
"""Below the key of any score."""
_HIGHEST = tl.constexpr(2**31 - 1)


@dataclass(frozen=True)
class _Shape:
    attrs: RoutingAttrs
    steps: tuple[RoutingStep, ...]
    """Those of the scores, and then those of the weights."""
    groups: int
    size: int
    padded_groups: int
    padded_size: int
    filling: float
    strides: tuple[int, int, int]
    """Along the experts: of the logits, the bias and the scales."""


@triton.jit
def _keys(scores: tl.tensor, exist: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores. NaN is the highest, and the two zeros are equal."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)
    keys = tl.where(scores == scores, tl.where(bits < 0, bits ^ _HIGHEST, bits), _HIGHEST)
    return tl.where(exist, keys, _TAKEN)


@triton.jit
def _ranks(keys: tl.tensor, index: tl.tensor, count: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """The place of each among the best `count`, or -1. Of two equal keys the lower index wins."""
    ranks = tl.full(keys.shape, -1, tl.int32)
    for rank in tl.static_range(count):
        best = tl.where(keys == tl.max(keys, axis, keep_dims=True), index, _HIGHEST)
        wins = index == tl.min(best, axis, keep_dims=True)
        ranks, keys = tl.where(wins, rank, ranks), tl.where(wins, _TAKEN, keys)
    return ranks


@triton.jit
def _applied(
    values: tl.tensor, count: tl.tensor, scales: tl.tensor, shape: tl.constexpr, at: tl.constexpr
) -> tl.tensor:
    """One step. Only the values that `count` take part in a sum."""
    step: tl.constexpr = shape.steps[at]
    kind: tl.constexpr = step.kind
    if kind == "softmax":
        values = tl.exp(values - tl.max(tl.where(count, values, -float("inf"))))
    if kind == "softmax" or kind == "normalise":
        total = tl.sum(tl.where(count, values, 0.0)) + step.number
        if step.least is not None:
            total = tl.where(total < step.least, step.least, total)
        values = tl.div_rn(values, total)
    elif kind == "sigmoid":
        values = tl.div_rn(1.0, 1 + tl.exp(-values))
    elif kind == "scale":
        values *= step.number
    else:
        values *= scales
    return round_as(values, tl.constexpr(step.dtype))


@triton.jit(do_not_specialize=["row_stride"])
def choose_experts(
    x: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    row_stride: tl.tensor,
    shape: tl.constexpr,
    dependent_launch: tl.constexpr,
) -> None:
    attrs: tl.constexpr = shape.attrs
    limit: tl.constexpr = attrs.limit
    if limit is None:
        expert = tl.arange(0, shape.padded_size)
        exist = expert < shape.size
    else:
        group = tl.arange(0, shape.padded_groups)[:, None]
        member = tl.arange(0, shape.padded_size)[None, :]
        expert, exist = group * shape.size + member, (group < shape.groups) & (member < shape.size)
    token, wide = tl.program_id(0).to(tl.int64), expert.to(tl.int64)
    if dependent_launch:
        await_operands()
    logits = tl.load(x + token * row_stride + wide * shape.strides[0], exist, 0.0).to(tl.float32)
    biases, factors = logits, logits
    if bias is not None:
        biases = tl.load(bias + wide * shape.strides[1], exist, 0.0).to(tl.float32)
    if scales is not None:
        factors = tl.load(scales + wide * shape.strides[2], exist, 0.0).to(tl.float32)

    scores = logits
    for at in tl.static_range(len(attrs.scoring)):
        scores = _applied(scores, exist, factors, shape, at)
    choice = scores if bias is None else round_as(scores + biases, tl.constexpr(attrs.bias))
    if limit is not None:
        is_best = _ranks(_keys(choice, exist), member, tl.constexpr(limit.best), 1) >= 0
        totals = tl.sum(tl.where(is_best, choice, 0.0), 1, keep_dims=True)
        keys = _keys(round_as(totals, tl.constexpr(limit.dtype)), group < shape.groups)
        choice = tl.where(
            _ranks(keys, group, tl.constexpr(limit.kept), 0) >= 0, choice, shape.filling
        )
    index = tl.where(exist, expert, _HIGHEST)
    ranks = _ranks(_keys(choice, exist), index, tl.constexpr(attrs.top_k), None)
    chosen, place = ranks >= 0, token * attrs.top_k + ranks
    tl.store(ids + place, wide, chosen)
    taken = choice if attrs.takes_choice else scores
    for at in tl.static_range(len(attrs.scoring), len(shape.steps)):
        taken = _applied(taken, chosen, factors, shape, at)
    tl.store(weights + place, narrow(taken, weights.dtype.element_ty), chosen)


def instantiate(
    attrs: RoutingAttrs, kernel: TritonRouting, matrices: Mapping[str, Matrix]
) -> list[Instance]:
    x, limit = matrices["x"], attrs.limit
    groups, number = (limit.groups.count, limit.groups.number) if limit else (1, None)
    first, second, third = (matrices.get(name, x).col_stride for name in ("x", "bias", "scales"))
    shape = _Shape(
        attrs,
        attrs.scoring + attrs.weighting,
        groups,
        x.cols // groups,
        triton.next_power_of_2(groups),
        triton.next_power_of_2(x.cols // groups),
        -float("inf") if number is None else number,
        (first, second, third),
    )
    pointers = {name: name for name in ("x", "bias", "scales", "ids", "weights")}
    (launch,) = kernel.launches(Sizes.of(attrs, matrices, x.rows)).values()
    arguments = {"row_stride": x.row_stride, "shape": shape}
    return [Instance(choose_experts, launch, pointers, arguments, fp_fusion=False)]
