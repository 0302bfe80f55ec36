"""How Triton kernels find, prefetch and load a layer's weight. Each format is a case here."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from msgspec.structs import replace

from opgraft.declarations.views import Matrix
from opgraft.ir.fused.linear import Layer
from opgraft.ir.weights import DENSE, Quantised
from opgraft.kernels.triton.common import Rows, load, prefetch_block, with_new_axes
from opgraft.kernels.triton.terms import Term, evaluate, resolved


@dataclass(frozen=True)
class Placed:
    """A layer, with its weight's layout and its share of the channel tiles."""

    layer: Layer
    out_features: int
    strides: tuple[tuple[int, int], ...]
    """Of each part: along the output channels, and along k."""
    first_tile: int
    end_tile: int
    formula: Term | None = None
    """Of a quantised weight. Its terms find their own places, so it has no strides."""


def place(layer: Layer, parts: list[Matrix], channels: int, first_tile: int = 0) -> Placed:
    """For tiles of so many `channels`."""
    outputs = layer.format.shape([part.shape for part in parts])[1 - layer.in_axis]
    tiles = first_tile, first_tile + triton.cdiv(outputs, channels)
    if isinstance(layer.format, Quantised):
        formula = resolved(layer.format.scheme.formula, layer.format.scheme, parts)
        return Placed(replace(layer, format=DENSE), outputs, (), *tiles, formula)
    strides = tuple((part if layer.in_axis else part.transposed)[3:] for part in parts)
    return Placed(layer, outputs, strides, *tiles)


class WeightRows(NamedTuple):
    """Some output channels. In Triton 3.6, `Rows` would lose their names inside a plain tuple."""

    starts: tl.tuple
    """In each part."""
    exist: tl.tensor
    channels: tl.tensor


@triton.jit
def weight_rows(parts: tl.tuple, placed: tl.constexpr, channel: tl.tensor) -> WeightRows:
    starts = ()  # type: tl.tuple
    for part in tl.static_range(len(parts)):
        if placed.formula is None:
            starts += (parts[part] + channel * placed.strides[part][0],)
        else:
            starts += (parts[part],)
    return WeightRows(starts, channel < placed.out_features, channel)


@triton.jit
def part_rows(rows: WeightRows, placed: tl.constexpr, part: tl.constexpr) -> Rows:
    stride: tl.constexpr = placed.strides[part][1]
    return Rows(rows.starts[part], rows.exist, stride)


@triton.jit
def load_weight(
    rows: WeightRows, placed: tl.constexpr, axes: tl.constexpr, k: tl.tensor, end: tl.constexpr
) -> tl.tensor:
    """Its values at the input channels `k`, as floats. `axes` are added to those of the rows."""
    formula: tl.constexpr = placed.formula
    if formula is None:
        values = load(with_new_axes(part_rows(rows, placed, 0), axes), k, end, "evict_first")
    else:
        row = tl.expand_dims(tl.minimum(rows.channels, placed.out_features - 1), axes)
        values = evaluate(formula, rows.starts, row, tl.minimum(k, end - 1))
        values = tl.where((k < end) & (row >= 0), values, 0.0)
    return values


@triton.jit
def prefetch_weight(
    parts: tl.tuple,
    placed: tl.constexpr,
    first: tl.tensor,
    begin: tl.tensor,
    work: tl.constexpr,
    channels: tl.constexpr,
) -> None:
    """One block, from the output channel `first` and the input channel `begin` on."""
    out_stride: tl.constexpr = placed.strides[0][0]
    in_stride: tl.constexpr = placed.strides[0][1]
    block_k: tl.constexpr = triton.next_power_of_2(work.block_k)
    corner = parts[0] + first * out_stride + begin.to(tl.int64) * in_stride
    rows, cols = placed.out_features - first, work.prologue.width - begin
    if in_stride == 1:
        prefetch_block(corner, rows, cols, channels, block_k, out_stride)
    elif out_stride == 1:
        prefetch_block(corner, cols, rows, block_k, channels, in_stride)
